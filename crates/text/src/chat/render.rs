//! Running a template on a conversation.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};

use serde_json::{Map, Value};

use super::ChatFormat;
use super::messages::{self, Message, Role};
use crate::template::{self, MAX_PROMPT_BYTES, Variables};
use crate::{Error, Result};

/// A template with one conversation's tools and variables. What it renders is [tagged](super::escape) until
/// it is [resolved](Self::resolve).
pub(super) struct Renderer<'a> {
    pub format: &'a ChatFormat,
    /// Those that the template cannot show itself.
    spelled_tools: Vec<Value>,
    variables: Variables,
}

impl<'a> Renderer<'a> {
    pub fn new(format: &'a ChatFormat, tools: &[Value], mut variables: Map<String, Value>) -> Self {
        let mut tools = tools.to_vec();
        if let Some(escaper) = &format.escaper {
            variables.iter_mut().for_each(|(name, value)| escaper.tag_variable(name, value));
            tools.iter_mut().for_each(|tool| escaper.tag_value(tool));
        }
        if format.own_tools.exist() && !tools.is_empty() {
            variables.insert("tools".into(), std::mem::take(&mut tools).into());
        }
        Self { format, spelled_tools: tools, variables: Variables::of_json(&variables) }
    }

    /// A request's messages, ready to be rendered.
    pub fn messages(&self, given: &[Value]) -> Result<Vec<Message>> {
        let mut messages = messages::normalise(given)?;
        self.format.own_tools.adapt_history(&mut messages);
        if let Some(escaper) = &self.format.escaper {
            messages.iter_mut().for_each(|message| escaper.tag_message(message));
        }
        // The template would refuse these too, but only after copying them.
        if messages.iter().map(|message| message.content.len()).sum::<usize>() > MAX_PROMPT_BYTES {
            let limit = MAX_PROMPT_BYTES >> 20;
            return Err(Error::Invalid(format!(
                "messages would make a prompt of more than {limit} MiB; send less"
            )));
        }
        Ok(messages)
    }

    pub fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        let mut messages = Cow::Borrowed(messages);
        if !self.format.own_tools.exist()
            && (!self.spelled_tools.is_empty() || messages.iter().any(Message::involves_tools))
        {
            messages::spell_out_tools(messages.to_mut(), &self.spelled_tools);
        }
        let attempt = |messages: &[Message]| {
            let messages = messages.iter().map(|Message { role, content, fields }| {
                template::message(role.name(), content, fields.as_deref())
            });
            let mut variables = self.variables.clone();
            variables.set("add_generation_prompt", add_generation_prompt);
            variables.set("messages", messages.collect::<minijinja::Value>());
            self.format.template.render_with(&variables)
        };
        // Agents put system messages among the others. A template may drop them, or take them only in some
        // places, which would change the prompt's start between turns. One fixed conversation shows both.
        if messages.iter().skip(1).any(|message| message.role == Role::System) {
            let marker = sentinel();
            let probe =
                [(Role::User, "a"), (Role::System, &marker), (Role::Assistant, "b"), (Role::User, "c")];
            let probe = probe.map(|(role, text)| Message::new(role, text.into()));
            if !attempt(&probe).is_ok_and(|text| text.contains(&marker)) {
                messages = messages::alternate(&messages, 1).into();
            }
        }
        let mut result = attempt(&messages);
        // Some templates insist that roles alternate, and some have no system role at all.
        for kept_system in [1, 0] {
            if matches!(result, Err(Error::Refused(_))) {
                result = attempt(&messages::alternate(&messages, kept_system)).or(result);
            }
        }
        result
    }

    /// The prompt for the tokenizer.
    pub fn resolve(&self, rendered: String) -> String {
        match &self.format.escaper {
            Some(escaper) => escaper.resolve(rendered),
            None => rendered,
        }
    }
}

/// A word that no conversation holds. Added to a message, it shows where the template puts that message's end.
pub(super) fn sentinel() -> String {
    format!("END{:016X}", RandomState::new().hash_one(()))
}
