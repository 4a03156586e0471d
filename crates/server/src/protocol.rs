//! What an API implements to write replies, and what it writes them with.

use std::fmt::Write;
use std::time::SystemTime;

use serde_json::{Value, json};

use crate::App;
use crate::choice::{Choice, random_id};
use crate::error::ApiError;

/// One API's way to write a reply.
pub trait Protocol: Send {
    fn whole(&self, choices: &[Choice]) -> Value;
    fn stream(&mut self, moment: Moment, choices: &[Choice], out: &mut Sse);
}

/// What has just happened. A number is a choice's index; a block is that choice's last.
#[derive(Clone, Copy)]
pub enum Moment<'a> {
    Start,
    BlockOpened(usize),
    Text(usize, &'a str),
    BlockClosed,
    Finished(usize),
    End,
    Failed(&'a ApiError),
}

/// What names a reply.
pub struct Identity {
    pub id: String,
    pub model: String,
    pub created: u64,
}

impl Identity {
    pub fn new(app: &App, prefix: &str) -> Self {
        Self { id: random_id(prefix), model: app.options.alias.clone(), created: unix_time() }
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// Server-sent events. JSON has no raw line breaks, so no text can end an event early.
#[derive(Default)]
pub struct Sse(String);

impl Sse {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self) -> String {
        std::mem::take(&mut self.0)
    }

    pub fn data(&mut self, data: impl std::fmt::Display) {
        let _ = write!(self.0, "data: {data}\n\n");
    }

    /// An event whose name is also its first field, `type`.
    pub fn named(&mut self, name: &str, fields: Value) {
        let _ = writeln!(self.0, "event: {name}");
        self.data(merged(json!({"type": name}), fields));
    }
}

/// The fields of two objects.
pub fn merged(mut first: Value, second: Value) -> Value {
    if let (Some(first), Value::Object(second)) = (first.as_object_mut(), second) {
        first.extend(second);
    }
    first
}
