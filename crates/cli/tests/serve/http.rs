//! A client that can also stall and hang up. It speaks HTTP/1.0, whose bodies end with the connection.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;

pub struct Connection(pub TcpStream);

impl Connection {
    pub fn open(address: &str) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        Self(stream)
    }

    pub fn write(mut self, text: &str) -> Self {
        self.0.write_all(text.as_bytes()).unwrap();
        self
    }

    pub fn send(self, method: &str, path: &str, headers: &[&str], body: &str) -> Self {
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        self.write(&format!(
            "{method} {path} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}",
            body.len()
        ))
    }

    pub fn rest(mut self) -> String {
        let mut text = String::new();
        self.0.read_to_string(&mut text).unwrap();
        text
    }

    pub fn reply(self) -> Reply {
        let text = self.rest();
        let (head, body) = text.split_once("\r\n\r\n").expect(&text);
        Reply { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), body: body.into() }
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Reply {
    #[track_caller]
    pub fn ok(self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    /// The data of each event; `[DONE]` is a string.
    #[track_caller]
    pub fn events(self) -> Vec<Value> {
        assert!(self.status == 200 && self.head.contains("text/event-stream"), "{self:?}");
        let data = self.body.lines().filter_map(|line| line.strip_prefix("data: "));
        data.map(|data| if data == "[DONE]" { data.into() } else { serde_json::from_str(data).unwrap() })
            .collect()
    }

    /// The error object, whose message must hold `word`.
    #[track_caller]
    pub fn error(self, status: u16, kind: &str, word: &str) -> Value {
        let error = serde_json::from_str::<Value>(&self.body).expect(&self.body)["error"].take();
        assert!(self.status == status && error["code"] == status && error["type"] == kind, "{self:?}");
        assert!(error["message"].as_str().unwrap().contains(word), "no {word:?} in {error}");
        error
    }

    #[track_caller]
    pub fn invalid(self, word: &str) {
        self.error(400, "invalid_request_error", word);
    }
}
