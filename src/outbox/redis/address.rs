//! Parses `redis.url`. No error contains a part of it, because any part may be a misplaced password.

use std::collections::BTreeMap;

use redis::{ConnectionInfo, IntoConnectionInfo};

use crate::{Error, Result};

/// It has no `Debug`, because it contains passwords.
pub struct Address {
    pub topology: Topology,
    /// The server, the Sentinels or the initial Cluster nodes, each with the credentials of the data nodes.
    pub nodes: Vec<ConnectionInfo>,
    pub uses_tls: bool,
}

pub enum Topology {
    Standalone,
    Sentinel { primary_name: String, username: Option<String>, password: Option<String> },
    Cluster,
}

impl Address {
    pub fn parse(url: &str) -> Result<Self> {
        Self::try_parse(url.trim()).ok_or_else(|| {
            Error::Config(
                "redis.url (REDIS_URL) must look like redis://user:password@host:6379/0, \
                 redis+sentinel://user:password@host1:26379,host2:26379/primary-name/0 or \
                 redis+cluster://user:password@host1:6379,host2:6379. Write rediss for TLS, \
                 and percent-encode any of @ : / ? # % in a password"
                    .into(),
            )
        })
    }

    fn try_parse(url: &str) -> Option<Self> {
        let (scheme, rest) = url.split_once("://").filter(|_| !url.contains('#'))?;
        let (scheme, mode) = scheme.split_once('+').unwrap_or((scheme, ""));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let mut options: BTreeMap<_, _> = url::form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        let (topology, database) = match mode {
            "" if !hosts.contains(',') => (Topology::Standalone, path),
            "cluster" => (Topology::Cluster, path),
            "sentinel" if !path.is_empty() && !path.contains('@') => {
                let (name, database) = path.split_once('/').unwrap_or((path, ""));
                let (username, password) = (options.remove("sentinel_username"), options.remove("sentinel_password"));
                (Topology::Sentinel { primary_name: name.into(), username, password }, database)
            }
            _ => return None,
        };
        let uses_tls = match scheme {
            "redis" | "valkey" => false,
            "rediss" | "valkeys" => true,
            _ => return None,
        };
        let parse_node = |host| format!("{scheme}://{credentials}@{host}/{database}").into_connection_info().ok();
        let nodes = hosts.split(',').map(parse_node).collect::<Option<_>>()?;
        options.is_empty().then_some(Self { topology, nodes, uses_tls })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sentinel_url_has_two_sets_of_credentials() {
        let address = Address::parse("rediss+sentinel://u:p%40@a:1,[::1]:2/shop/3?sentinel_password=s%26").unwrap();
        let Topology::Sentinel { primary_name, username, password } = address.topology else { panic!("no Sentinel") };
        assert_eq!((&*primary_name, username, password.as_deref()), ("shop", None, Some("s&")));
        let settings = address.nodes[1].redis_settings();
        assert_eq!((settings.username(), settings.password(), settings.db()), (Some("u"), Some("p@"), 3));
        assert!(address.uses_tls && address.nodes.len() == 2);
    }

    #[test]
    fn credentials_and_port_are_optional() {
        assert_eq!(Address::parse("redis://cache").unwrap().nodes[0].addr().to_string(), "cache:6379");
    }

    #[test]
    fn a_malformed_url_is_refused_without_its_password() {
        for url in [
            "31337",
            "http://u:31337@a",
            "redis://u:31337@a,b",
            "redis://u:31337@a/x",
            "redis://u:1/31337@a",
            "redis://a?password=31337",
            "rediss://u:31337@a#insecure",
            "redis+sentinel://u:31337@a",
            "redis+sentinel://u:1/31337@a/shop",
        ] {
            let error = Address::parse(url).err().expect(url).to_string();
            assert!(error.starts_with("redis.url") && !error.contains("31337"), "{url}");
        }
    }
}
