use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use anyhow::{Context, Result};

use crate::{DEADLINE, Host};

impl Host {
    /// Asks a plain HTTP server from this host, and returns the status and the body.
    pub fn http_get(&self, server: SocketAddr, path: &str) -> Result<(u16, String)> {
        self.http(server, "GET", path, "")
    }

    pub(crate) fn http(
        &self,
        server: SocketAddr,
        method: &str,
        path: &str,
        json: &str,
    ) -> Result<(u16, String)> {
        let mut stream = self.enter(|| {
            TcpStream::connect_timeout(&server, DEADLINE).with_context(|| format!("connect to {server}"))
        })?;
        stream.set_read_timeout(Some(DEADLINE))?;
        // In HTTP/1.0 the body comes whole, and ends with the connection.
        let kind = if method == "PATCH" { "application/apply-patch+yaml" } else { "application/json" };
        let headers = format!("Host: {server}\r\nContent-Type: {kind}\r\nContent-Length: {}", json.len());
        stream.write_all(format!("{method} {path} HTTP/1.0\r\n{headers}\r\n\r\n{json}").as_bytes())?;
        let mut response = String::new();
        stream.read_to_string(&mut response)?;

        let parsed = response
            .split_once("\r\n\r\n")
            .and_then(|(head, body)| Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned())));
        parsed.with_context(|| format!("{server} answered {response:?}"))
    }
}
