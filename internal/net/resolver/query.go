package resolver

import "golang.org/x/net/dns/dnsmessage"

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
	m := dnsmessage.Message{
		Header: dnsmessage.Header{ID: q.header.ID, Response: true, Truncated: truncated,
			RecursionDesired: q.header.RecursionDesired, RecursionAvailable: true, RCode: code},
		Questions: []dnsmessage.Question{q.question},
	}
	answer, err := m.Pack()
	if err != nil {
		m.Questions = nil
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
