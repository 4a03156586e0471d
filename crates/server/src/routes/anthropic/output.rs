//! Anthropic's message, and its events.

use serde_json::{Value, json};

use super::signature;
use crate::choice::{Block, Choice, Kind};
use crate::lazy::Lazy;
use crate::protocol::{Identity, Moment, Protocol, Sse, merged};

pub struct Messages {
    pub identity: Identity,
    pub omits_thinking: bool,
}

impl Messages {
    fn content_block(&self, Block { kind, id, text, .. }: &Block) -> Value {
        match kind {
            Kind::Reasoning if self.omits_thinking => {
                json!({"type": "thinking", "thinking": "", "signature": signature::seal(text)})
            }
            Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": ""}),
            Kind::Content => json!({"type": "text", "text": text}),
            Kind::Call(name) => {
                let input = serde_json::from_str(text).unwrap_or(json!({}));
                json!({"type": "tool_use", "id": id, "name": name, "input": input})
            }
        }
    }
}

fn ending(choice: &Choice) -> Value {
    let reason = choice.finish.as_ref().map(|_| match (choice.stop_string(), choice.calls().next()) {
        (Some(_), _) => "stop_sequence",
        _ if choice.was_cut_short() => "max_tokens",
        (_, Some(_)) => "tool_use",
        _ => "end_turn",
    });
    json!({"stop_reason": reason, "stop_sequence": choice.stop_string()})
}

fn usage(Choice { usage, .. }: &Choice) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.generated_tokens,
    })
}

impl Protocol for Messages {
    fn whole(&self, choices: &[Choice]) -> Lazy {
        // `input` must be an object, so a cut call could only pass for a whole one with other arguments.
        let blocks = choices[0].blocks.iter().filter(|block| !block.is_cut_call());
        let message = json!({
            "id": self.identity.id,
            "type": "message",
            "role": "assistant",
            "model": self.identity.model,
            "content": blocks.map(|block| self.content_block(block)).collect::<Value>(),
            "usage": usage(&choices[0]),
        });
        merged(message, ending(&choices[0])).into()
    }

    fn stream(&mut self, moment: Moment, choices: &[Choice], out: &mut Sse) {
        let choice = &choices[0];
        let index = choice.blocks.len().saturating_sub(1);
        let is_omitted = || self.omits_thinking && choice.last_block().kind == Kind::Reasoning;
        match moment {
            Moment::Start => out.named("message_start", Lazy::field("message", self.whole(choices))),
            Moment::Idle => out.named("ping", json!({})),
            Moment::BlockOpened(_) => out.named(
                "content_block_start",
                json!({"index": index, "content_block": self.content_block(choice.last_block())}),
            ),
            Moment::Text(..) if is_omitted() => {}
            Moment::Text(_, text) => {
                let delta = match choice.last_block().kind {
                    Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    Kind::Content => json!({"type": "text_delta", "text": text}),
                    Kind::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
                };
                out.named("content_block_delta", json!({"index": index, "delta": delta}));
            }
            Moment::BlockClosed => {
                if is_omitted() {
                    let delta = json!({"type": "signature_delta", "signature": signature::seal(&choice.last_block().text)});
                    out.named("content_block_delta", json!({"index": index, "delta": delta}));
                }
                out.named("content_block_stop", json!({"index": index}));
            }
            Moment::Finished(_) => {
                out.named("message_delta", json!({"delta": ending(choice), "usage": usage(choice)}))
            }
            Moment::End => out.named("message_stop", json!({})),
            Moment::Failed(error) => out.named("error", json!({"error": error.anthropic_object()})),
        }
    }
}
