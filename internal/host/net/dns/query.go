package dns

import (
	"net/netip"

	"golang.org/x/net/dns/dnsmessage"
)

// query is a message that asks a question.
type query struct {
	message  []byte
	header   dnsmessage.Header
	question dnsmessage.Question
}

// parseQuery takes only plain queries: the host's servers may trust the host
// with updates and zone transfers, but that trust is not the cluster's.
func parseQuery(message []byte) (q query, ok bool) {
	var p dnsmessage.Parser
	header, err := p.Start(message)
	if err != nil || header.Response || header.OpCode != 0 {
		return q, false
	}
	question, err := p.Question()
	const typeIXFR = 251
	return query{message, header, question}, err == nil && question.Type != dnsmessage.TypeAXFR && question.Type != typeIXFR
}

// empty is an answer with no records.
func (q query) empty(code dnsmessage.RCode, truncated bool) []byte {
	return q.reply(code, truncated, nil)
}

func (q query) wantsAddresses() bool {
	return q.question.Class == dnsmessage.ClassINET && (q.question.Type == dnsmessage.TypeA || q.question.Type == dnsmessage.TypeAAAA)
}

// answer gives those of the addresses that are of the version asked for.
func (q query) answer(addresses []netip.Addr) []byte {
	var records []dnsmessage.Resource
	header := dnsmessage.ResourceHeader{Name: q.question.Name, Class: dnsmessage.ClassINET, TTL: 5}
	for _, a := range addresses {
		if a.Is4() && q.question.Type == dnsmessage.TypeA {
			records = append(records, dnsmessage.Resource{Header: header, Body: &dnsmessage.AResource{A: a.As4()}})
		} else if a.Is6() && q.question.Type == dnsmessage.TypeAAAA {
			records = append(records, dnsmessage.Resource{Header: header, Body: &dnsmessage.AAAAResource{AAAA: a.As16()}})
		}
	}
	return q.reply(dnsmessage.RCodeSuccess, false, records)
}

// fitDatagram sends the client to TCP for an answer that is larger than it takes by UDP.
func (q query) fitDatagram(answer []byte) []byte {
	room := 512
	if m := (dnsmessage.Message{}); len(answer) > room && m.Unpack(q.message) == nil {
		for _, record := range m.Additionals {
			if record.Header.Type == dnsmessage.TypeOPT {
				room = max(room, int(record.Header.Class))
			}
		}
	}
	if len(answer) > min(room, maxDatagram) {
		return q.empty(dnsmessage.RCodeSuccess, true)
	}
	return answer
}

func (q query) reply(code dnsmessage.RCode, truncated bool, records []dnsmessage.Resource) []byte {
	m := dnsmessage.Message{
		Answers: records,
		Header: dnsmessage.Header{ID: q.header.ID, Response: true, Truncated: truncated,
			RecursionDesired: q.header.RecursionDesired, RecursionAvailable: true, RCode: code},
		Questions: []dnsmessage.Question{q.question},
	}
	answer, err := m.Pack()
	if err != nil {
		m.Questions, m.Answers = nil, nil
		answer, _ = m.Pack() // A header alone always packs.
	}
	return answer
}

func (q query) answeredBy(message []byte) bool {
	var p dnsmessage.Parser
	header, err := p.Start(message)
	return err == nil && header.Response && header.ID == q.header.ID
}

// declines reports whether an answer leaves the question to the next server.
func declines(answer []byte) bool {
	code := dnsmessage.RCode(answer[3] & 0xf)
	return code == dnsmessage.RCodeServerFailure || code == dnsmessage.RCodeRefused || code == dnsmessage.RCodeNotImplemented
}
