//! How a prompt ends: with the start of a new turn, after its last message, or within that message.

use super::Conversation;
use super::messages::{Message, Role};
use super::render::{Renderer, sentinel};
use crate::reply::Reasoning;
use crate::{Error, Result};

pub(super) struct Prompt {
    /// Not yet resolved.
    pub text: String,
    /// The state in which the reply starts.
    pub reasoning: Reasoning,
    /// Whether the reply goes on with content that the prompt began.
    pub continues_content: bool,
}

pub(super) fn prompt(renderer: &Renderer, conversation: &Conversation) -> Result<Prompt> {
    let mut messages = renderer.messages(&conversation.messages)?;
    let last = &messages[messages.len() - 1];
    let invalid = |message: &str| Err(Error::Invalid(message.into()));
    let continues = match (conversation.continue_final_message, conversation.add_generation_prompt) {
        (Some(true), Some(true)) => {
            return invalid("continue_final_message and add_generation_prompt must not both be true");
        }
        (Some(true), _) if !last.calls().is_empty() => {
            return invalid("continue_final_message needs a final message without tool_calls");
        }
        (Some(continues), _) => continues,
        (None, Some(false)) => false,
        (None, _) => last.role == Role::Assistant && last.calls().is_empty(),
    };
    match last.role {
        _ if !continues => whole(renderer, &messages, conversation.add_generation_prompt.unwrap_or(true)),
        Role::Assistant if messages.len() == 1 => {
            invalid("messages must hold more than an assistant message")
        }
        Role::Assistant => prefill(renderer, messages),
        _ => match up_to_content(renderer, &mut messages)? {
            Some(text) => Ok(Prompt { text, reasoning: Reasoning::Off, continues_content: true }),
            None => invalid("continue_final_message cannot be obeyed: the template leaves that message out"),
        },
    }
}

fn whole(renderer: &Renderer, messages: &[Message], add_generation_prompt: bool) -> Result<Prompt> {
    let text = renderer.render(messages, add_generation_prompt)?;
    let reasoning = match renderer.format.thinking {
        Some(marks) if text.trim_end().ends_with(marks.open) => Reasoning::Open(marks),
        Some(marks) if !text.trim_end().ends_with(marks.close) => Reasoning::Optional(marks),
        _ => Reasoning::Off,
    };
    Ok(Prompt { text, reasoning, continues_content: false })
}

/// Continues the final assistant message: within its reasoning if it has nothing else, or else its content.
fn prefill(renderer: &Renderer, mut messages: Vec<Message>) -> Result<Prompt> {
    let (marks, last) = (renderer.format.thinking, messages.len() - 1);
    let (mut thought, mut content) = (messages[last].reasoning().to_owned(), messages[last].content.clone());
    let mut is_open = content.is_empty();
    // Clients that know of no `reasoning_content` write the marks themselves.
    let inline = marks.and_then(|marks| Some((content.trim_start().strip_prefix(marks.open)?, marks.close)));
    let inline = inline.filter(|_| thought.is_empty());
    let has_reasoning = inline.is_some() || !thought.is_empty();
    if let Some((rest, close)) = inline {
        let (inside, after) = rest.split_once(close).unwrap_or((rest, ""));
        is_open = !rest.contains(close);
        (thought, content) = (inside.trim_start().to_owned(), after.trim_start_matches('\n').to_owned());
        thought.truncate(if is_open { thought.len() } else { thought.trim_end().len() });
    }
    let reasoning = match marks {
        _ if is_open && !has_reasoning => return whole(renderer, &messages[..last], true),
        Some(marks) if is_open => Reasoning::Open(marks),
        None if is_open => {
            let cause = "messages end with reasoning_content, but this model's template has no reasoning";
            return Err(Error::Invalid(format!("{cause}; send it as content")));
        }
        _ => Reasoning::Off,
    };

    messages[last].content = content.clone();
    let rendered = if has_reasoning && marks.is_some() {
        match up_to_reasoning(renderer, &mut messages, &thought)? {
            Some(_) if !is_open => up_to_content(renderer, &mut messages)?,
            rendered => rendered,
        }
    } else {
        up_to_content(renderer, &mut messages)?
    };
    let text = match rendered {
        Some(text) => text,
        // Many templates drop a message's reasoning, so it is written here as the model would write it.
        None => {
            let Prompt { mut text, reasoning: start, .. } = whole(renderer, &messages[..last], true)?;
            if let Some(marks) = marks.filter(|_| has_reasoning || matches!(start, Reasoning::Open(_))) {
                match (start, text.rfind(marks.open)) {
                    (Reasoning::Open(_), _) => {}
                    (Reasoning::Off, Some(at)) if text[at + marks.open.len()..].trim() == marks.close => {
                        text.replace_range(at + marks.open.len().., "\n")
                    }
                    _ => text += &format!("{}\n", marks.open),
                }
                text += &thought;
                text += if is_open { "" } else { marks.close };
            }
            text + &content
        }
    };
    Ok(Prompt { text, reasoning, continues_content: !content.is_empty() })
}

/// The template's text up to the end of the last message's content, if it writes that.
fn up_to_content(renderer: &Renderer, messages: &mut [Message]) -> Result<Option<String>> {
    let sentinel = sentinel();
    messages[messages.len() - 1].content += &sentinel;
    Ok(cut_at(renderer.render(messages, false)?, &sentinel))
}

/// The same up to the end of `thought`, which becomes the last message's reasoning.
fn up_to_reasoning(renderer: &Renderer, messages: &mut [Message], thought: &str) -> Result<Option<String>> {
    let (sentinel, last) = (sentinel(), messages.len() - 1);
    messages[last].set("reasoning_content", format!("{thought}{sentinel}"));
    let rendered = renderer.render(messages, false)?;
    messages[last].set("reasoning_content", thought);
    Ok(cut_at(rendered, &sentinel))
}

fn cut_at(mut text: String, sentinel: &str) -> Option<String> {
    text.truncate(text.rfind(sentinel)?);
    Some(text.replace(sentinel, ""))
}
