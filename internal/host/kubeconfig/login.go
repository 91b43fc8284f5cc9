package kubeconfig

import "encoding/base64"

// Login is a kubeconfig for another person. Its cluster, context and user are all called Name.
type Login struct {
	Name, Server, Token string
	// CA is PEM.
	CA []byte
	// Namespace may be empty.
	Namespace string
}

// Render returns the whole file.
func (l Login) Render() ([]byte, error) {
	d, err := parse(nil)
	if err != nil {
		return nil, err
	}
	cluster, context, user := d.add(sections[0], l.Name), d.add(sections[1], l.Name), d.add(sections[2], l.Name)
	set(cluster, "server", text(l.Server))
	set(cluster, "certificate-authority-data", text(base64.StdEncoding.EncodeToString(l.CA)))
	set(context, "cluster", text(l.Name))
	set(context, "user", text(l.Name))
	if l.Namespace != "" {
		set(context, "namespace", text(l.Namespace))
	}
	set(user, "token", text(l.Token))
	d.use(l.Name)
	return d.render()
}
