//! What a template knows of tools, and the ids of calls that it accepts.

use serde_json::{Value, json};

use super::messages::Message;
use crate::reply::syntax::{CallSyntax, TAGGED_JSON};
use crate::template::ChatTemplate;
use crate::{Error, Result};

const PROBE: &str = "probe_for_tools";
const SHORT_ID_LEN: usize = 9;

#[derive(Clone, Copy)]
pub(super) enum OwnTools {
    /// The template has none, so the model is taught a syntax in the system message.
    None,
    Known(&'static CallSyntax),
    /// The model was trained on a syntax that the reply parser cannot read.
    Unknown,
}

impl OwnTools {
    pub fn of(template: &ChatTemplate) -> Self {
        let source = template.source();
        let shows_probe = |word: &str, variables: Value| {
            let render = |variables| template.render(variables).ok();
            source.contains(word)
                && variables.as_object().and_then(render).is_some_and(|text| text.contains(PROBE))
        };
        let (user, parameters) =
            (json!({"role": "user", "content": "Hi"}), json!({"type": "object", "properties": {}}));
        let tool = json!({"type": "function", "function": {"name": PROBE, "description": "", "parameters": parameters}});
        // Some templates can only join the arguments as a string.
        let writes_calls = |arguments: Value| {
            let call = json!({"id": "call00001", "type": "function", "function": {"name": PROBE, "arguments": arguments}});
            let calls = [json!(""), Value::Null]
                .map(|content| json!({"role": "assistant", "content": content, "tool_calls": [call]}));
            calls.iter().any(|call| shows_probe("tool_calls", json!({"messages": [user, call]})))
        };
        match CallSyntax::of_template(source) {
            Some(syntax) if source.contains("tools") => Self::Known(syntax),
            // It cannot list the tools, but its calls are those that are taught.
            Some(syntax) if std::ptr::eq(syntax, &TAGGED_JSON) => Self::None,
            _ if shows_probe("tools", json!({"messages": [user], "tools": [tool]})) => Self::Unknown,
            _ if writes_calls(json!({})) || writes_calls(json!("{}")) => Self::Unknown,
            _ => Self::None,
        }
    }

    /// Whether tools and earlier calls go to the template as they are.
    pub fn exist(self) -> bool {
        !matches!(self, Self::None)
    }

    /// The syntax of a reply's calls.
    pub fn syntax(self) -> Result<&'static CallSyntax> {
        match self {
            Self::None => Ok(&TAGGED_JSON),
            Self::Known(syntax) => Ok(syntax),
            Self::Unknown => Err(Error::Invalid(
                "tools cannot be called, because this model's chat template writes calls in a syntax that is \
                 not supported; leave them out, or give another chat template"
                    .into(),
            )),
        }
    }

    /// Gives earlier calls and their results ids of the form that the template demands.
    pub fn adapt_ids(self, messages: &mut [Message]) {
        if !matches!(self, Self::Known(syntax) if syntax.needs_short_ids()) {
            return;
        }
        for fields in messages.iter_mut().filter_map(|message| message.fields.as_deref_mut()) {
            let calls = fields.get_mut("tool_calls").and_then(Value::as_array_mut);
            calls.into_iter().flatten().for_each(|call| shorten(&mut call["id"]));
            fields.get_mut("tool_call_id").into_iter().for_each(shorten);
        }
    }
}

/// The result depends on the id alone, so that a conversation's earlier prompts stay cached.
fn shorten(id: &mut Value) {
    let text = id.as_str().unwrap_or_default();
    if text.len() == SHORT_ID_LEN && text.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return;
    }
    // FNV-1a, in base 36.
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = text.bytes().fold(0xcbf2_9ce4_8422_2325, step);
    let digits = (0..SHORT_ID_LEN as u32)
        .filter_map(|place| char::from_digit((hash / 36u64.pow(place) % 36) as u32, 36));
    *id = digits.collect::<String>().into();
}
