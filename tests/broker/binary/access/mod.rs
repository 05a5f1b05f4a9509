//! Access control, TLS and the token, on the built binary.
