//! Separating a reply into reasoning, content and tool calls while it streams.

use std::sync::Arc;

use super::arguments::{ArgumentReader, Step};
use super::scan::{Match, any, before, is_gap, sequence};
use super::syntax::{CallSyntax, LIST, NAME, Thinking};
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
    /// The pending text is a call within the reasoning.
    Draft(Box<Draft>),
    /// Before the answer, or after a call. Characters for which this holds are dropped.
    Skip(fn(char) -> bool),
    Content,
    /// The pending text may be a call. It starts with any whitespace and then the opening mark, or the
    /// separator if it is a later one of a list.
    Header {
        later: bool,
    },
    Arguments {
        tool: usize,
        reader: ArgumentReader,
    },
    Close,
    /// After a call of a list.
    InList,
}

const AFTER_CALLS: State = State::Skip(|c| is_gap(c) || c == ';');

/// Calls within reasoning are real if the reply ends with them, and otherwise part of the reasoning. They
/// are held back until that is known.
#[derive(Clone)]
struct Draft {
    marks: &'static Thinking,
    /// Reads the pending text as if the reasoning had been closed.
    parser: ReplyParser,
    read: usize,
    deltas: Vec<Delta>,
}

impl Draft {
    /// Reads more of `pending`, and says whether it still holds nothing but calls.
    fn read(&mut self, pending: &str) -> bool {
        let deltas = self.parser.push(&pending[self.read..]);
        self.read = pending.len();
        let only_calls = !deltas.iter().any(|delta| matches!(delta, Delta::Content(_)));
        self.deltas.extend(deltas);
        only_calls
    }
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

    /// Whatever was held back, such as the calls that end unclosed reasoning. A call that was cut short
    /// keeps its incomplete arguments.
    pub fn finish(&mut self) -> Vec<Delta> {
        if let State::Draft(draft) = &mut self.state
            && draft.read(&self.pending)
            && draft.parser.calls_made > usize::from(matches!(draft.parser.state, State::Arguments { .. }))
        {
            let mut deltas = std::mem::take(&mut draft.deltas);
            *self = draft.parser.clone();
            deltas.extend(self.rest());
            return deltas;
        }
        self.rest().into_iter().collect()
    }

    /// The text that was held back, without looking for calls in it.
    pub fn rest(&mut self) -> Option<Delta> {
        let rest = self.take(self.pending.len());
        if let State::Draft(draft) = &self.state {
            self.state = State::Reasoning { marks: draft.marks, begun: true };
        }
        match self.state {
            State::Reasoning { .. } if !rest.trim().is_empty() => Some(Delta::Reasoning(rest)),
            State::Start(_) | State::Content | State::Header { .. } if !rest.is_empty() => {
                Some(Delta::Content(rest))
            }
            _ => None,
        }
    }

    /// The mark that would close the reasoning, while the reply is within it.
    pub fn reasoning_end(&self) -> Option<&'static str> {
        match &self.state {
            State::Reasoning { marks, .. } => Some(marks.close),
            State::Draft(draft) => Some(draft.marks.close),
            _ => None,
        }
    }

    /// Whether the reasoning so far ends with calls, whole or begun, which count if the reply ends with them.
    pub fn is_drafting(&self) -> bool {
        matches!(self.state, State::Draft(_))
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

    /// Where in the reply a call within the reasoning starts, from its tool's name until its end.
    pub(crate) fn draft_start(&self) -> Option<usize> {
        let State::Draft(draft) = &self.state else { return None };
        match draft.parser.state {
            State::Arguments { .. } | State::Close | State::InList | State::Header { later: true } => {
                draft.parser.call_start
            }
            _ => None,
        }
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
            (&mut State::Reasoning { marks, .. }, calls) => self.reasoning(marks, calls, deltas),
            (State::Draft(draft), Some(calls)) => {
                let (marks, (end, closed)) = (draft.marks, before(&self.pending, draft.marks.close));
                (closed || !draft.read(&self.pending[..end])).then(|| {
                    let start = self.pending.len() - self.pending.trim_start_matches(is_gap).len();
                    self.emit(start + calls.syntax.open.len(), Delta::Reasoning, deltas);
                    State::Reasoning { marks, begun: true }
                })
            }
            (&mut State::Skip(is_dropped), calls) => {
                self.skip(is_dropped);
                let unmarked = calls.is_some_and(|calls| calls.syntax.open.is_empty());
                (!self.pending.is_empty()).then_some(if unmarked {
                    State::Header { later: false }
                } else {
                    State::Content
                })
            }
            (State::Content, Some(calls)) if !calls.syntax.open.is_empty() => self
                .emit_until(calls.syntax.open, Delta::Content, deltas)
                .map(|_| State::Header { later: false }),
            (&mut State::Header { later }, Some(calls)) => self.header(&calls, later, deltas),
            (State::Arguments { tool, reader }, Some(calls)) => {
                let mut json = String::new();
                let step = reader.step(calls.syntax, &calls.tools[*tool], &self.pending, &mut json);
                if !json.is_empty() && (calls.parallel || self.calls_made == 1) {
                    deltas.push(Delta::Arguments(json));
                }
                let (Step::Took(len) | Step::Done(len)) = step else { return false };
                self.take(len);
                if matches!(step, Step::Took(_)) {
                    return true;
                }
                Some(if calls.syntax.closes[0].is_empty() { AFTER_CALLS } else { State::Close })
            }
            (State::Close, Some(calls)) => {
                match any(calls.syntax.closes.iter().map(|close| sequence(&self.pending, *close))) {
                    Match::Partial(_) => None,
                    found => {
                        self.take(if let Match::Whole(len) = found { len } else { 0 });
                        Some(if calls.syntax.in_list { State::InList } else { AFTER_CALLS })
                    }
                }
            }
            (State::InList, _) => {
                let [_, separator, end] = LIST;
                match (sequence(&self.pending, [separator]), sequence(&self.pending, [end])) {
                    (Match::Partial(_), _) => None,
                    (Match::Whole(_), _) => Some(State::Header { later: true }),
                    (_, found) => {
                        self.take(if let Match::Whole(len) = found { len } else { 0 });
                        Some(AFTER_CALLS)
                    }
                }
            }
            _ => {
                self.emit(self.pending.len(), Delta::Content, deltas);
                None
            }
        };
        next.map(|state| self.state = state).is_some()
    }

    /// Emits reasoning up to its closing mark or a call, whichever comes first.
    fn reasoning(
        &mut self,
        marks: &'static Thinking,
        calls: Option<Arc<Calls>>,
        deltas: &mut Vec<Delta>,
    ) -> Option<State> {
        let open = calls.as_ref().map(|calls| calls.syntax.open).filter(|open| !open.is_empty());
        match open.filter(|open| before(&self.pending, open).0 < before(&self.pending, marks.close).0) {
            Some(open) => self.emit_until(open, Delta::Reasoning, deltas).map(|_| {
                let parser = Self { consumed: self.consumed, ..Self::new(Reasoning::Off, calls) };
                State::Draft(Box::new(Draft { marks, parser, read: 0, deltas: Vec::new() }))
            }),
            None => self.emit_until(marks.close, Delta::Reasoning, deltas).map(|end| {
                self.take(end);
                State::Skip(|c| c == '\n')
            }),
        }
    }

    /// Starts the call that the pending text names. Text that names no offered tool is content.
    fn header(&mut self, calls: &Calls, later: bool, deltas: &mut Vec<Delta>) -> Option<State> {
        let CallSyntax { open, in_list, headers, arguments, .. } = calls.syntax;
        let [list_start, separator, _] = LIST;
        let start = self.pending.len() - self.pending.trim_start_matches(is_gap).len();
        let after_open = start + if later { separator.len() } else { open.len() };
        // A list's grammar starts with its first call.
        let call_start = if later { self.call_start } else { Some(self.consumed + start) };
        let mut may_match = false;
        for (index, tool) in calls.tools.iter().enumerate() {
            for header in *headers {
                let lead = (*in_list && !later).then(|| list_start.to_owned());
                let parts = header.iter().map(|part| part.replace(NAME, &tool.name));
                let parts = lead.into_iter().chain(parts).chain([arguments.first().into()]);
                match sequence(&self.pending[after_open..], parts) {
                    Match::Whole(len) => {
                        self.call_start = call_start;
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
                            self.call_start = call_start;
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
