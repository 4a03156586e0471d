//! Separating a reply into reasoning, content and tool calls while it streams.

use std::sync::Arc;

use super::arguments::{ArgumentReader, Step};
use super::scan::{Match, before, is_gap, sequence};
use super::syntax::{CallSyntax, NAME, Thinking};
use super::tools::Tool;

/// The next part of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delta {
    Reasoning(String),
    Content(String),
    /// A call of the named tool begins.
    Call(String),
    /// More of the latest call's arguments. Joined, they are a JSON object.
    Arguments(String),
}

/// Whether a reply has reasoning.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Reasoning {
    Off,
    /// The model may open it first of all.
    Optional(&'static Thinking),
    /// The prompt has opened it.
    Open(&'static Thinking),
}

/// The calls that a reply may make.
#[derive(Debug)]
pub(crate) struct Calls {
    pub syntax: &'static CallSyntax,
    pub tools: Vec<Tool>,
    pub parallel: bool,
}

#[derive(Clone)]
enum State {
    Start(&'static Thinking),
    Reasoning {
        marks: &'static Thinking,
        begun: bool,
    },
    /// Before the answer, or after a call. Characters for which this holds are dropped.
    Skip(fn(char) -> bool),
    Content,
    /// The pending text may be a call; it starts with any whitespace and the opening mark.
    Header,
    Arguments {
        tool: usize,
        reader: ArgumentReader,
    },
    Close,
}

/// Gives the same parts however the text is cut, and holds back only what may be the start of a mark.
#[derive(Clone)]
pub struct ReplyParser {
    calls: Option<Arc<Calls>>,
    state: State,
    pending: String,
    /// Bytes of the reply before `pending`.
    consumed: usize,
    calls_made: usize,
    call_start: Option<usize>,
}

impl ReplyParser {
    pub(crate) fn new(reasoning: Reasoning, calls: Option<Arc<Calls>>) -> Self {
        let state = match reasoning {
            Reasoning::Off => State::Skip(|_| false),
            Reasoning::Optional(marks) => State::Start(marks),
            Reasoning::Open(marks) => State::Reasoning { marks, begun: false },
        };
        Self { calls, state, pending: String::new(), consumed: 0, calls_made: 0, call_start: None }
    }

    pub fn push(&mut self, text: &str) -> Vec<Delta> {
        self.pending.push_str(text);
        let mut deltas = Vec::new();
        while !self.pending.is_empty() && self.advance(&mut deltas) {}
        deltas
    }

    /// Whatever was held back. A call that was cut short keeps its incomplete arguments.
    pub fn finish(&mut self) -> Option<Delta> {
        let rest = self.take(self.pending.len());
        match self.state {
            State::Reasoning { .. } if !rest.trim().is_empty() => Some(Delta::Reasoning(rest)),
            State::Start(_) | State::Content | State::Header if !rest.is_empty() => {
                Some(Delta::Content(rest))
            }
            _ => None,
        }
    }

    /// The mark that would close the reasoning, while the reply is within it.
    pub fn reasoning_end(&self) -> Option<&'static str> {
        if let State::Reasoning { marks, .. } = self.state { Some(marks.close) } else { None }
    }

    /// Whether the arguments of the latest call that was reported are still incomplete.
    pub fn is_within_call(&self) -> bool {
        let is_reported = self.calls.as_ref().is_some_and(|calls| calls.parallel || self.calls_made == 1);
        is_reported && matches!(self.state, State::Arguments { .. })
    }

    /// Where in the reply the latest call starts, as soon as it is clear that one is meant.
    pub(crate) fn call_start(&self) -> Option<usize> {
        self.call_start
    }

    fn take(&mut self, len: usize) -> String {
        self.consumed += len;
        self.pending.drain(..len).collect()
    }

    fn emit(&mut self, len: usize, kind: fn(String) -> Delta, deltas: &mut Vec<Delta>) {
        if len > 0 {
            deltas.push(kind(self.take(len)));
        }
    }

    fn skip(&mut self, is_dropped: fn(char) -> bool) {
        self.take(self.pending.len() - self.pending.trim_start_matches(is_dropped).len());
    }

    /// Emits the text before `mark`, holding its trailing whitespace. Returns where the mark then ends.
    fn emit_until(
        &mut self,
        mark: &str,
        kind: fn(String) -> Delta,
        deltas: &mut Vec<Delta>,
    ) -> Option<usize> {
        let (end, found) = before(&self.pending, mark);
        let len = self.pending[..end].trim_end_matches(is_gap).len();
        self.emit(len, kind, deltas);
        found.then_some(end - len + mark.len())
    }

    /// Makes one move, and says whether another may be possible without more text.
    fn advance(&mut self, deltas: &mut Vec<Delta>) -> bool {
        let next = match (&mut self.state, self.calls.clone()) {
            (&mut State::Start(marks), _) => match sequence(&self.pending, [marks.open]) {
                Match::Whole(len) => {
                    self.take(len);
                    Some(State::Reasoning { marks, begun: false })
                }
                Match::Partial(_) => None,
                Match::No => Some(State::Skip(|_| false)),
            },
            (&mut State::Reasoning { marks, begun: false }, _) => {
                self.skip(is_gap);
                (!self.pending.is_empty()).then_some(State::Reasoning { marks, begun: true })
            }
            (&mut State::Reasoning { marks, .. }, _) => {
                self.emit_until(marks.close, Delta::Reasoning, deltas).map(|end| {
                    self.take(end);
                    State::Skip(|c| c == '\n')
                })
            }
            (&mut State::Skip(is_dropped), calls) => {
                self.skip(is_dropped);
                let unmarked = calls.is_some_and(|calls| calls.syntax.open.is_empty());
                (!self.pending.is_empty()).then_some(if unmarked { State::Header } else { State::Content })
            }
            (State::Content, Some(calls)) if !calls.syntax.open.is_empty() => {
                self.emit_until(calls.syntax.open, Delta::Content, deltas).map(|_| State::Header)
            }
            (State::Header, Some(calls)) => self.header(&calls, deltas),
            (State::Arguments { tool, reader }, Some(calls)) => {
                let mut json = String::new();
                let step =
                    reader.step(&calls.syntax.arguments, &calls.tools[*tool], &self.pending, &mut json);
                if !json.is_empty() && (calls.parallel || self.calls_made == 1) {
                    deltas.push(Delta::Arguments(json));
                }
                let (Step::Took(len) | Step::Done(len)) = step else { return false };
                self.take(len);
                if matches!(step, Step::Took(_)) {
                    return true;
                }
                Some(State::Close)
            }
            (State::Close, Some(calls)) => match sequence(&self.pending, calls.syntax.close) {
                Match::Partial(_) => None,
                found => {
                    self.take(if let Match::Whole(len) = found { len } else { 0 });
                    Some(State::Skip(|c| is_gap(c) || c == ';'))
                }
            },
            _ => {
                self.emit(self.pending.len(), Delta::Content, deltas);
                None
            }
        };
        next.map(|state| self.state = state).is_some()
    }

    /// Starts the call that the pending text names. Text that names no offered tool is content.
    fn header(&mut self, calls: &Calls, deltas: &mut Vec<Delta>) -> Option<State> {
        let CallSyntax { open, headers, arguments, .. } = calls.syntax;
        let start = self.pending.len() - self.pending.trim_start_matches(is_gap).len();
        let after_open = start + open.len();
        let mut may_match = false;
        for (index, tool) in calls.tools.iter().enumerate() {
            for header in *headers {
                let parts = header.iter().map(|part| part.replace(NAME, &tool.name));
                let text = &self.pending[after_open..];
                match sequence(text, parts.chain([arguments.first().into()])) {
                    Match::Whole(len) => {
                        self.call_start = Some(self.consumed + start);
                        self.take(after_open + len - 1);
                        self.calls_made += 1;
                        if calls.parallel || self.calls_made == 1 {
                            deltas.push(Delta::Call(tool.name.clone()));
                        }
                        return Some(State::Arguments { tool: index, reader: ArgumentReader::default() });
                    }
                    Match::Partial(matched) => {
                        may_match = true;
                        // Without an opening mark, only a tool's name tells a call from other JSON.
                        if !open.is_empty() || header[..matched].iter().any(|part| part.contains(NAME)) {
                            self.call_start = Some(self.consumed + start);
                        }
                    }
                    Match::No => {}
                }
            }
        }
        (!may_match).then(|| {
            self.emit(after_open, Delta::Content, deltas);
            State::Content
        })
    }
}
