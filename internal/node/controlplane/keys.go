package controlplane

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	apiserverv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/rotation"
	"kelp/internal/node/controlplane/rekey"
)

const encryptionConfig = nodefs.Run + "/encryption.json"

// keyFiles are those that differ while a rotation has two sets of keys.
type keyFiles struct {
	// accounts has the keys by which tokens are accepted.
	accounts string
	// signerCert and signerKey are the one authority that answers certificate requests.
	signerCert, signerKey string
}

// prepareKeys writes the files in the forms that the components take.
func prepareKeys() (keyFiles, error) {
	r, err := pki.OwnRotation()
	if err != nil {
		return keyFiles{}, err
	} else if r == nil {
		key, err := os.ReadFile(nodefs.EncryptionKey)
		if err == nil {
			err = writeEncryptionConfig(key)
		}
		return keyFiles{nodefs.ServiceAccountKey, nodefs.CACert, nodefs.CAKey}, err
	}
	files := keyFiles{nodefs.Run + "/service-accounts.key", nodefs.Run + "/signer.crt", nodefs.Run + "/signer.key"}
	if r.Stage == rotation.Drop {
		// This process outlives the rotation, and must follow the authority's renewals.
		files.signerCert, files.signerKey = nodefs.CACert, nodefs.CAKey
	} else if err := errors.Join(
		os.WriteFile(files.signerCert, r.Accepted(nodefs.CACert)[0], 0o600),
		os.WriteFile(files.signerKey, r.Accepted(nodefs.CAKey)[0], 0o600),
	); err != nil {
		return files, err
	}
	return files, errors.Join(
		os.WriteFile(files.accounts, bytes.Join(r.Accepted(nodefs.ServiceAccountKey), []byte("\n")), 0o600),
		writeEncryptionConfig(r.Accepted(nodefs.EncryptionKey)...),
	)
}

// writeEncryptionConfig has the API server write with the first key, and read with any.
func writeEncryptionConfig(keys ...[]byte) error {
	secrets := apiserverv1.ResourceConfiguration{Resources: []string{"secrets"}}
	for _, key := range keys {
		secrets.Providers = append(secrets.Providers, apiserverv1.ProviderConfiguration{
			Secretbox: &apiserverv1.SecretboxConfiguration{Keys: []apiserverv1.Key{{Name: rekey.KeyName, Secret: string(bytes.TrimSpace(key))}}},
		})
	}
	data, err := json.Marshal(apiserverv1.EncryptionConfiguration{
		TypeMeta:  metav1.TypeMeta{APIVersion: apiserverv1.SchemeGroupVersion.String(), Kind: "EncryptionConfiguration"},
		Resources: []apiserverv1.ResourceConfiguration{secrets},
	})
	if err != nil {
		return err
	}
	return os.WriteFile(encryptionConfig, data, 0o600)
}
