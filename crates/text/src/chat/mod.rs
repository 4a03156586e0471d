//! From a conversation to a prompt, with the grammar and the parser for its reply.

mod messages;

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Map, Value};

use crate::reply::syntax::{CallSyntax, TAGGED_JSON, Thinking};
use crate::reply::tools::Tool;
use crate::reply::{Calls, Reasoning, ReplyParser};
use crate::{ChatTemplate, Error, Grammar, Result, Shape};

/// Whether the model must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

/// Messages and tools in OpenAI's shapes, and what is asked of the reply.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    /// A final assistant message is continued, not answered.
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub tool_choice: ToolChoice,
    /// At most one call in the reply.
    pub single_call: bool,
    /// The form of the answer, after any reasoning.
    pub shape: Option<Shape>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

pub struct Prepared {
    pub prompt: String,
    pub grammar: Option<Grammar>,
    pub parser: ReplyParser,
}

/// A template, and what its text shows about how its model reasons and calls tools.
pub struct ChatFormat {
    template: ChatTemplate,
    thinking: Option<&'static Thinking>,
    native_calls: Option<&'static CallSyntax>,
}

impl ChatFormat {
    pub fn new(template: ChatTemplate) -> Self {
        let source = template.source();
        let native_calls = CallSyntax::of_template(source).filter(|_| source.contains("tools"));
        Self { thinking: Thinking::of_template(source), native_calls, template }
    }

    pub fn template(&self) -> &ChatTemplate {
        &self.template
    }

    pub fn prepare(&self, conversation: &Conversation) -> Result<Prepared> {
        let mut messages = messages::normalise(&conversation.messages)?;
        let calls = self.calls(conversation)?;
        let prefill = messages.pop_if(|last| last["role"] == "assistant" && last["tool_calls"].is_null());
        if messages.is_empty() {
            return Err(Error::Invalid("messages must hold more than an assistant message".into()));
        }
        let tools = if calls.is_some() { &conversation.tools[..] } else { &[] };
        let mut prompt = self.render(messages, tools, &conversation.variables, true)?;

        let mut reasoning = match self.thinking {
            Some(marks) if prompt.trim_end().ends_with(marks.open) => Reasoning::Open(marks),
            Some(marks) if !prompt.trim_end().ends_with(marks.close) => Reasoning::Optional(marks),
            _ => Reasoning::Off,
        };
        let must_call = matches!(conversation.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        if let Some(text) = prefill.as_ref().map(messages::content).filter(|text| !text.is_empty()) {
            if must_call || conversation.shape.is_some() {
                return Err(Error::Invalid(
                    "messages must not end with an assistant message when the reply's form is constrained"
                        .into(),
                ));
            }
            if let Reasoning::Open(marks) = std::mem::replace(&mut reasoning, Reasoning::Off) {
                prompt += marks.close;
            }
            prompt += text;
        }

        let parser = ReplyParser::new(reasoning, calls.clone());
        let grammar = match (calls, &conversation.shape) {
            (Some(calls), _) if must_call => Some(Grammar::reply(reasoning, Some(&calls), None)?),
            (calls, Some(shape)) => Some(Grammar::reply(reasoning, calls.as_deref(), Some(shape))?),
            (Some(calls), None) => Grammar::once_calling(&calls, parser.clone())?,
            (None, None) => None,
        };
        Ok(Prepared { prompt, grammar, parser })
    }

    /// For each of the assistant's turns: the prompt that asks for it, and the text up to its end.
    pub fn assistant_turns(&self, conversation: &Conversation) -> Result<Vec<[String; 2]>> {
        let messages = messages::normalise(&conversation.messages)?;
        self.calls(conversation)?;
        let up_to = |end: usize, asks_for_reply| {
            self.render(
                messages[..end].to_vec(),
                &conversation.tools,
                &conversation.variables,
                asks_for_reply,
            )
        };
        let turns = (1..messages.len()).filter(|&index| messages[index]["role"] == "assistant");
        let turns: Vec<_> =
            turns.map(|index| Ok([up_to(index, true)?, up_to(index + 1, false)?])).collect::<Result<_>>()?;
        if turns.is_empty() {
            return Err(Error::Invalid(
                "messages must hold an assistant message that answers another".into(),
            ));
        }
        Ok(turns)
    }

    fn calls(&self, conversation: &Conversation) -> Result<Option<Arc<Calls>>> {
        let parse = |(index, definition)| Tool::parse(index, definition);
        let mut tools: Vec<Tool> = conversation.tools.iter().enumerate().map(parse).collect::<Result<_>>()?;
        let mut names = HashSet::new();
        if let Some(tool) = tools.iter().find(|tool| !names.insert(tool.name.as_str())) {
            return Err(Error::Invalid(format!("tools defines {:?} twice", tool.name)));
        }
        let syntax = self.native_calls.unwrap_or(&TAGGED_JSON);
        // Unmarked calls have no separator, and their templates refuse a turn with two.
        let mut parallel = !conversation.single_call && !syntax.open.is_empty();
        match &conversation.tool_choice {
            ToolChoice::None => return Ok(None),
            ToolChoice::Auto if tools.is_empty() => return Ok(None),
            ToolChoice::Auto | ToolChoice::Required => {}
            ToolChoice::Named(name) => {
                tools.retain(|tool| tool.name == *name);
                parallel = false;
            }
        }
        if tools.is_empty() {
            return Err(Error::Invalid("tool_choice asks for a tool that is not in tools".into()));
        }
        Ok(Some(Arc::new(Calls { syntax, tools, parallel })))
    }

    fn render(
        &self,
        mut messages: Vec<Value>,
        tools: &[Value],
        variables: &Map<String, Value>,
        asks_for_reply: bool,
    ) -> Result<String> {
        let mut variables = variables.clone();
        variables.insert("add_generation_prompt".into(), asks_for_reply.into());
        if self.native_calls.is_none() {
            messages::spell_out_tools(&mut messages, tools);
        } else if !tools.is_empty() {
            variables.insert("tools".into(), tools.into());
        }
        let mut attempt = |messages: Vec<Value>| {
            variables.insert("messages".into(), messages.into());
            self.template.render(&variables)
        };
        let mut result = attempt(messages.clone());
        // Some templates insist that roles alternate, and some have no system role at all.
        for kept_system in [1, 0] {
            if matches!(result, Err(Error::Refused(_))) {
                result = attempt(messages::alternate(&messages, kept_system)).or(result);
            }
        }
        result
    }
}
