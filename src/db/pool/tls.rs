//! Validates the TLS parameters of a database URL. The drivers ignore unknown ones, and connect without verification.

use super::ConnectionManager;

/// A parameter whose name contains one of these concerns TLS.
const TLS_WORDS: &[&str] =
    &["ssl", "tls", "cert", "trust", "keystore", "encrypt", "encmode", "secure", "channel_binding"];
const MODE_KEYS: &[&str] = &["sslmode", "ssl-mode"];
const CLIENT_KEYS: &[&str] = &["sslcert", "ssl-cert", "sslkey", "ssl-key"];

/// What one driver accepts beside `MODE_KEYS` and `CLIENT_KEYS`.
struct Syntax {
    ca_keys: &'static [&'static str],
    other_keys: &'static [&'static str],
    unverified_modes: &'static [&'static str],
    verified_modes: &'static [&'static str],
    example: &'static str,
}

const POSTGRES: Syntax = Syntax {
    ca_keys: &["sslrootcert", "ssl-root-cert", "ssl-ca"],
    other_keys: &[],
    unverified_modes: &["disable", "allow", "prefer", "require"],
    verified_modes: &["verify-ca", "verify-full"],
    example: "?sslmode=verify-full&sslrootcert=/path/ca.pem",
};

const MYSQL: Syntax = Syntax {
    ca_keys: &["sslca", "ssl-ca"],
    other_keys: &["tls-sni-servername"],
    unverified_modes: &["disabled", "preferred", "required"],
    verified_modes: &["verify_ca", "verify_identity"],
    example: "?ssl-mode=verify_identity&ssl-ca=/path/ca.pem",
};

/// Rejects a TLS parameter that would have no effect. The message shows no value, since one may be a password.
pub fn check_parameters(url: &str) -> Result<(), String> {
    // The driver reports a malformed URL.
    let Ok(url) = url::Url::parse(url) else { return Ok(()) };
    let syntax = match url.scheme() {
        "postgres" | "postgresql" => POSTGRES,
        "mysql" | "mariadb" => MYSQL,
        _ => return Ok(()),
    };
    let reject = |problem: String| Err(format!("{problem}. To verify the server, write {}", syntax.example));
    let modes = [syntax.unverified_modes, syntax.verified_modes].concat();
    let known_keys = [CLIENT_KEYS, syntax.ca_keys, syntax.other_keys].concat();
    let mut mode = std::env::var("PGSSLMODE").ok().filter(|_| url.scheme().starts_with("postgres")).unwrap_or_default();
    for (key, value) in url.query_pairs() {
        if MODE_KEYS.contains(&&*key) {
            mode = value.to_ascii_lowercase();
            if !modes.contains(&&*mode) {
                return reject(format!("has a value of {key} that is none of {}", modes.join(", ")));
            }
        } else if !known_keys.contains(&&*key) && TLS_WORDS.iter().any(|word| key.to_ascii_lowercase().contains(word)) {
            return reject(format!("has the parameter {key}, which the driver would ignore"));
        }
    }
    match url.query_pairs().find(|(key, _)| syntax.ca_keys.contains(&&**key)) {
        Some((key, _)) if !syntax.verified_modes.contains(&&*mode) => reject(format!(
            "has the parameter {key}, which is ignored unless the mode is {}",
            syntax.verified_modes.join(" or ")
        )),
        _ => Ok(()),
    }
}

/// Whether the driver verifies the certificate, and whether it verifies the host name.
pub fn get_verification(manager: &ConnectionManager) -> (bool, bool) {
    match manager {
        #[cfg(feature = "postgres")]
        ConnectionManager::Postgres(options) => {
            use sqlx::postgres::PgSslMode::{VerifyCa, VerifyFull};
            (matches!(options.get_ssl_mode(), VerifyCa | VerifyFull), matches!(options.get_ssl_mode(), VerifyFull))
        }
        #[cfg(feature = "mysql")]
        ConnectionManager::MySql(options) => {
            use sqlx::mysql::MySqlSslMode::{VerifyCa, VerifyIdentity};
            let mode = options.get_ssl_mode();
            (matches!(mode, VerifyCa | VerifyIdentity), matches!(mode, VerifyIdentity))
        }
        #[cfg(feature = "sqlite")]
        ConnectionManager::Sqlite(_) => (false, false),
    }
}
