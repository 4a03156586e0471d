//! From a conversation to a prompt, with the grammar and the parser for its reply.

mod cut_call;
mod ending;
mod escape;
mod messages;
mod render;
mod training;

use std::collections::HashSet;
use std::sync::Arc;

use dacapo_gguf::Metadata;
use serde_json::{Map, Value};

use escape::Escaper;
use render::Renderer;
pub use training::TrainingTurn;

use crate::reply::syntax::{CallSyntax, TAGGED_JSON, Thinking};
use crate::reply::tools::Tool;
use crate::reply::{Calls, ReplyParser};
use crate::{ChatTemplate, Error, Grammar, Result, Shape, Tokenizer};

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
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub tool_choice: ToolChoice,
    /// At most one call in the reply.
    pub single_call: bool,
    /// The form of the answer, after any reasoning.
    pub shape: Option<Shape>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// With `false`, the prompt ends with the last message and opens no turn.
    pub add_generation_prompt: Option<bool>,
    /// Unset, a final assistant message without calls is continued, unless `add_generation_prompt` is `false`.
    pub continue_final_message: Option<bool>,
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
    escaper: Option<Escaper>,
    /// The format for conversations with tools, if that is another, or why its template does not compile.
    with_tools: Option<Result<Box<Self>, String>>,
}

impl ChatFormat {
    /// Without a vocabulary, so no token's name is escaped in its prompts.
    pub fn new(template: ChatTemplate) -> Self {
        let source = template.source();
        let native_calls = CallSyntax::of_template(source).filter(|_| source.contains("tools"));
        Self {
            thinking: Thinking::of_template(source),
            native_calls,
            template,
            escaper: None,
            with_tools: None,
        }
    }

    /// A template for a model with this vocabulary. Names of its special tokens in a conversation stay text.
    pub fn with_tokenizer(template: ChatTemplate, tokenizer: &Arc<Tokenizer>) -> Self {
        let escaper = Some(Escaper::new(tokenizer.clone(), template.source()));
        Self { escaper, ..Self::new(template.with_tokens(tokenizer)) }
    }

    /// The file's own templates, if it has any.
    pub fn from_metadata(metadata: &Metadata, tokenizer: &Arc<Tokenizer>) -> Result<Option<Self>> {
        let compile = |source| Ok(Self::with_tokenizer(ChatTemplate::new(source)?, tokenizer));
        let tool_use: Option<&str> = metadata.get("tokenizer.chat_template.tool_use")?;
        let Some(source) = metadata.get("tokenizer.chat_template")? else {
            return tool_use.map(compile).transpose();
        };
        let cause = |error| match error {
            Error::Template(cause) => format!("{cause}, in tokenizer.chat_template.tool_use"),
            other => other.to_string(),
        };
        let with_tools = tool_use.map(|source| compile(source).map(Box::new).map_err(cause));
        Ok(Some(Self { with_tools, ..compile(source)? }))
    }

    pub fn template(&self) -> &ChatTemplate {
        &self.template
    }

    fn for_conversation(&self, conversation: &Conversation) -> Result<&Self> {
        match &self.with_tools {
            Some(format)
                if !conversation.tools.is_empty() && conversation.tool_choice != ToolChoice::None =>
            {
                format.as_deref().map_err(|cause| Error::Template(cause.clone()))
            }
            _ => Ok(self),
        }
    }

    pub fn prepare(&self, conversation: &Conversation) -> Result<Prepared> {
        let format = self.for_conversation(conversation)?;
        let calls = format.calls(conversation)?;
        let is_listed = |tool: &&Value| calls.is_some() && tool["defer_loading"] != true;
        let tools: Vec<Value> = conversation.tools.iter().filter(is_listed).cloned().collect();
        let mut variables = conversation.variables.clone();
        // llama.cpp's names for today's date. Without them, some templates state the day that they were written.
        for (name, pattern) in [("date_string", "%d %b %Y"), ("datetime", "%b %d %Y")] {
            variables.entry(name).or_insert(format.template.now().format(pattern).to_string().into());
        }
        let renderer = Renderer::new(format, &tools, variables);
        let ending::Prompt { text, reasoning, continues_content } = ending::prompt(&renderer, conversation)?;
        let prompt = renderer.resolve(text);

        let must_call = matches!(conversation.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        if continues_content && (must_call || conversation.shape.is_some()) {
            return Err(Error::Invalid(
                "messages must not end with an assistant message when the reply's form is constrained".into(),
            ));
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
}
