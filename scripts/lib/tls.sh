# Generates a private CA, a server certificate for localhost, and an unrelated CA for certificate rejection tests.

generate_certificates() {
    has_command openssl || die "--tls requires openssl, which is not on PATH; install it"
    cat >"$WORK_DIR/openssl.cnf" <<'END'
[req]
distinguished_name = name
[name]
[authority]
basicConstraints = critical, CA:TRUE
keyUsage = critical, keyCertSign
subjectKeyIdentifier = hash
[leaf]
basicConstraints = critical, CA:FALSE
keyUsage = critical, digitalSignature, keyEncipherment
# The nodes of a Redis Cluster present this certificate to each other.
extendedKeyUsage = serverAuth, clientAuth
subjectAltName = DNS:localhost
authorityKeyIdentifier = keyid
END
    (
        cd "$WORK_DIR" &&
            generate_key ca -x509 -days 30 -extensions authority -out ca.pem &&
            generate_key other_ca -x509 -days 30 -extensions authority -out other_ca.pem &&
            generate_key server -out server.csr &&
            openssl x509 -req -in server.csr -CA ca.pem -CAkey ca.key -set_serial 1 -days 30 -sha256 \
                -extfile openssl.cnf -extensions leaf -out server.pem &&
            chmod 600 server.key
    ) &>"$WORK_DIR/openssl.log" || die "openssl failed: $(tail -n 5 "$WORK_DIR/openssl.log")"
}

generate_key() {
    openssl req -config openssl.cnf -newkey rsa:2048 -sha256 -nodes -keyout "$1.key" -subj "/CN=order-release $1" "${@:2}"
}

print_certificate_paths() {
    echo "ca=$WORK_DIR/ca.pem"
    echo "other_ca=$WORK_DIR/other_ca.pem"
}
