//! Gathering a request's events into choices, for a protocol to write whole or as a stream.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use dacapo::{Event, Part, Request};
use futures_util::stream;

use crate::App;
use crate::body::with_json;
use crate::choice::{Block, Choice, Kind};
use crate::engine::{self, Engine, Events};
use crate::error::{ApiError, Json, Result};
use crate::fields::Field;
use crate::protocol::{Moment, Protocol, Sse};
use crate::unsupported::Scope;

/// The most events that go into one write.
const EVENTS_PER_WRITE: usize = 256;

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
    scopes: &'static [Scope],
    route: fn(&App, &Engine, &Field) -> Result<Plan>,
) -> Result<Response> {
    let Plan { requests, choices, protocol, stream } = with_json(&app, body, scopes, route).await?;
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
        while self.out.as_ref()?.is_empty() && self.unfinished > 0 {
            if let Err(error) = self.receive().await {
                self.tell(Moment::Failed(&error));
                self.unfinished = 0;
            }
        }
        Some(self.out.as_mut()?.take()).filter(|text| !text.is_empty())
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
                choice.last_parts().into_iter().for_each(|part| self.add(index, part));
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
            self.choices[index].blocks.push(Block::new(kind));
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
