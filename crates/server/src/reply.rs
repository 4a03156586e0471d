//! Gathering a request's events into choices, for a protocol to write whole or as a stream.

use std::convert::Infallible;
use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use dacapo::{Event, Finish, Logprobs, Part, ReplyParser, Request, Usage};
use futures_util::stream;
use serde_json::{Value, json};

use crate::App;
use crate::body::with_json;
use crate::engine::{self, Engine, Events};
use crate::error::{ApiError, Json, Result};
use crate::fields::Field;

/// The most events that go into one write.
const EVENTS_PER_WRITE: usize = 256;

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

#[derive(Clone, PartialEq, Eq)]
pub enum Kind {
    Reasoning,
    Content,
    /// Its text is the arguments of the named tool.
    Call(String),
}

/// A stretch of one kind of text.
pub struct Block {
    pub kind: Kind,
    pub id: String,
    pub text: String,
}

/// One reply so far.
#[derive(Default)]
pub struct Choice {
    pub blocks: Vec<Block>,
    /// The tokens whose log-probabilities were asked for. A prompt's first has none.
    pub scored: Vec<(u32, Option<Logprobs>)>,
    pub generated: Vec<u32>,
    /// The tokens up to the end of the reasoning's text.
    pub reasoning_tokens: usize,
    pub finish: Option<Finish>,
    /// Until the end, only the prompt's length.
    pub usage: Usage,
    /// A prompt counts once, however many choices continue it.
    counts_prompt: bool,
    parser: Option<ReplyParser>,
    echo: Option<String>,
}

impl Choice {
    pub fn new(prompt_tokens: usize, counts_prompt: bool, parser: Option<ReplyParser>) -> Self {
        let mut choice = Self { counts_prompt, parser, ..Self::default() };
        choice.usage.prompt_tokens = prompt_tokens;
        choice
    }

    /// Starts with the prompt's text, and its first token if tokens are scored.
    pub fn echo(&mut self, text: String, first_token: Option<u32>) {
        self.echo = Some(text);
        self.scored.extend(first_token.map(|id| (id, None)));
    }

    pub fn text(&self, kind: &Kind) -> String {
        self.blocks.iter().filter(|block| block.kind == *kind).map(|block| block.text.as_str()).collect()
    }

    pub fn calls(&self) -> impl Iterator<Item = (&str, &Block)> {
        self.blocks.iter().filter_map(|block| {
            if let Kind::Call(name) = &block.kind { Some((&**name, block)) } else { None }
        })
    }

    pub fn last_block(&self) -> &Block {
        self.blocks.last().expect("moments about a block follow its opening")
    }

    pub fn was_cut_short(&self) -> bool {
        matches!(self.finish, Some(Finish::MaxTokens | Finish::ContextFull))
    }

    pub fn stop_string(&self) -> Option<&str> {
        if let Some(Finish::Stop(text)) = &self.finish { Some(text) } else { None }
    }

    fn parts(&mut self, text: &str) -> Vec<Part> {
        let echo = self.echo.take().map(Part::Content);
        let parts = self
            .parser
            .as_mut()
            .map_or_else(|| vec![Part::Content(text.to_owned())], |parser| parser.push(text));
        if parts.iter().any(|part| matches!(part, Part::Reasoning(_))) {
            self.reasoning_tokens = self.generated.len();
        }
        echo.into_iter().chain(parts).collect()
    }
}

/// The counts of all choices together, and the time of the slowest.
pub fn total_usage(choices: &[Choice]) -> Usage {
    let mut total = Usage::default();
    for Choice { usage, counts_prompt, .. } in choices {
        if *counts_prompt {
            total.prompt_tokens += usage.prompt_tokens;
            total.cached_tokens += usage.cached_tokens;
        }
        total.generated_tokens += usage.generated_tokens;
        total.prompt_time = total.prompt_time.max(usage.prompt_time);
        total.generation_time = total.generation_time.max(usage.generation_time);
    }
    total
}

/// llama-server's `timings`.
pub fn timings(choices: &[Choice]) -> Value {
    let usage = total_usage(choices);
    let computed = usage.prompt_tokens - usage.cached_tokens;
    let rate =
        |tokens: usize, time: Duration| if time.is_zero() { 0.0 } else { tokens as f64 / time.as_secs_f64() };
    json!({
        "cache_n": usage.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": usage.prompt_time.as_secs_f64() * 1e3,
        "prompt_per_second": rate(computed, usage.prompt_time),
        "predicted_n": usage.generated_tokens,
        "predicted_ms": usage.generation_time.as_secs_f64() * 1e3,
        // Each choice's first token comes with its prompt, before this clock starts.
        "predicted_per_second": rate(usage.generated_tokens.saturating_sub(choices.len()), usage.generation_time),
    })
}

/// What names a reply.
pub struct Identity {
    pub id: String,
    pub model: String,
    pub created: u64,
}

impl Identity {
    pub fn new(app: &App, prefix: &str) -> Self {
        Self {
            id: format!("{prefix}{}", random_id()),
            model: app.options.alias.clone(),
            created: unix_time(),
        }
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn random_id() -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(24).collect()
}

/// Server-sent events. JSON has no raw line breaks, so no text can end an event early.
#[derive(Default)]
pub struct Sse(String);

impl Sse {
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

/// What a route wants done. Requests and choices correspond.
pub struct Plan {
    pub requests: Vec<Request>,
    pub choices: Vec<Choice>,
    pub protocol: Box<dyn Protocol>,
    pub stream: bool,
}

/// Runs the plan that `route` makes of the body. When the client hangs up, this future or its stream
/// is dropped, and the events with it, which cancels the work.
pub async fn generate(
    app: Arc<App>,
    body: Body,
    route: fn(&App, &Engine, &Field) -> Result<Plan>,
) -> Result<Response> {
    let Plan { requests, choices, protocol, stream } = with_json(&app, body, route).await?;
    let events = app.engine()?.submit(requests).await?;
    let mut reply =
        Reply { events, unfinished: choices.len(), choices, protocol, out: stream.then(Sse::default) };
    if !stream {
        while reply.unfinished > 0 {
            reply.receive().await?;
        }
        let whole =
            tokio::task::spawn_blocking(move || Json(reply.protocol.whole(&reply.choices)).into_response());
        return whole.await.map_err(ApiError::internal);
    }

    reply.tell(Moment::Start);
    let chunks = stream::unfold(reply, |mut reply| async {
        let text = reply.next_text().await?;
        Some((Ok::<_, Infallible>(text), reply))
    });
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    Ok((headers, Body::from_stream(chunks)).into_response())
}

struct Reply {
    events: Events,
    choices: Vec<Choice>,
    unfinished: usize,
    protocol: Box<dyn Protocol>,
    /// What waits to be sent, if this is a stream.
    out: Option<Sse>,
}

impl Reply {
    fn tell(&mut self, moment: Moment) {
        if let Some(out) = &mut self.out {
            self.protocol.stream(moment, &self.choices, out);
        }
    }

    async fn next_text(&mut self) -> Option<String> {
        while self.out.as_ref()?.0.is_empty() && self.unfinished > 0 {
            if let Err(error) = self.receive().await {
                self.tell(Moment::Failed(&error));
                self.unfinished = 0;
            }
        }
        Some(std::mem::take(&mut self.out.as_mut()?.0)).filter(|text| !text.is_empty())
    }

    async fn receive(&mut self) -> Result<()> {
        let mut events = Vec::new();
        if self.events.recv_many(&mut events, EVENTS_PER_WRITE).await == 0 {
            return Err(engine::stopped());
        }
        events.into_iter().try_for_each(|(index, event)| self.apply(index, event))
    }

    fn apply(&mut self, index: usize, event: Event) -> Result<()> {
        let choice = &mut self.choices[index];
        match event {
            Event::PromptToken { id, logprobs, .. } => choice.scored.push((id, Some(logprobs))),
            Event::Token { id, text, logprobs, .. } => {
                choice.generated.push(id);
                choice.scored.extend(logprobs.map(|logprobs| (id, Some(logprobs))));
                choice.parts(&text).into_iter().for_each(|part| self.add(index, part));
            }
            Event::Finished { reason, usage, .. } => {
                let mut parts = choice.parts("");
                parts.extend(choice.parser.as_mut().and_then(ReplyParser::finish));
                parts.into_iter().for_each(|part| self.add(index, part));
                (self.choices[index].finish, self.choices[index].usage) = (Some(reason), usage);
                self.close_block(index);
                self.tell(Moment::Finished(index));
                self.unfinished -= 1;
                if self.unfinished == 0 {
                    self.tell(Moment::End);
                }
            }
            Event::Failed { error, .. } => return Err(error.into()),
            _ => {}
        }
        Ok(())
    }

    fn add(&mut self, index: usize, part: Part) {
        let current = self.choices[index].blocks.last().map(|block| &block.kind);
        let unless_current = |kind: Kind| Some(kind).filter(|kind| current != Some(kind));
        let (opens, text) = match part {
            Part::Reasoning(text) if !text.is_empty() => (unless_current(Kind::Reasoning), text),
            Part::Content(text) if !text.is_empty() => (unless_current(Kind::Content), text),
            Part::Call(name) => (Some(Kind::Call(name)), String::new()),
            Part::Arguments(text) => (None, text),
            _ => return,
        };
        if let Some(kind) = opens {
            self.close_block(index);
            let prefix = match kind {
                Kind::Reasoning => "rs",
                Kind::Content => "msg",
                Kind::Call(_) => "call",
            };
            self.choices[index].blocks.push(Block {
                kind,
                id: format!("{prefix}_{}", random_id()),
                text: String::new(),
            });
            self.tell(Moment::BlockOpened(index));
        }
        if let Some(block) = self.choices[index].blocks.last_mut().filter(|_| !text.is_empty()) {
            block.text += &text;
            self.tell(Moment::Text(index, &text));
        }
    }

    fn close_block(&mut self, index: usize) {
        if !self.choices[index].blocks.is_empty() {
            self.tell(Moment::BlockClosed);
        }
    }
}
