//! What a template knows of tools, and the form of earlier calls that it accepts.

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
        let (source, call) = (template.source(), text_before_call(template));
        let is_taught = |syntax| std::ptr::eq(syntax, &TAGGED_JSON);
        // Some families write the name, and no JSON, straight after the same mark.
        let has_bare_name = call.as_ref().is_some_and(|text| text.trim_end().ends_with(TAGGED_JSON.open));
        match CallSyntax::of_template(source) {
            Some(syntax) if is_taught(syntax) && has_bare_name => Self::Unknown,
            Some(syntax) if source.contains("tools") => Self::Known(syntax),
            // It cannot list the tools, but its calls are those that are taught.
            Some(syntax) if is_taught(syntax) => Self::None,
            _ if call.is_some() || lists_tools(template) => Self::Unknown,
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

    /// Gives earlier calls and their results the form that Mistral's templates need.
    pub fn adapt_history(self, messages: &mut [Message]) {
        if !matches!(self, Self::Known(syntax) if syntax.needs_short_ids()) {
            return;
        }
        for fields in messages.iter_mut().filter_map(|message| message.fields.as_deref_mut()) {
            for call in fields.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
                shorten(&mut call["id"]);
                // Some print the function whole, and the model writes its name first.
                let function = &mut call["function"];
                *function =
                    json!({"name": function["name"].take(), "arguments": function["arguments"].take()});
            }
            fields.get_mut("tool_call_id").into_iter().for_each(shorten);
        }
    }
}

fn lists_tools(template: &ChatTemplate) -> bool {
    let function =
        json!({"name": PROBE, "description": "", "parameters": {"type": "object", "properties": {}}});
    let variables = json!({"messages": [greeting()], "tools": [{"type": "function", "function": function}]});
    template.source().contains("tools") && text_before_probe(template, &variables).is_some()
}

/// What the template writes up to the name of an earlier call, if it writes calls.
fn text_before_call(template: &ChatTemplate) -> Option<String> {
    // Some templates can only join the arguments as a string, and some want no content beside a call.
    let forms =
        [json!({}), json!("{}")].map(|arguments| [(arguments.clone(), json!("")), (arguments, Value::Null)]);
    let mut forms = forms.into_iter().flatten().filter(|_| template.source().contains("tool_calls"));
    forms.find_map(|(arguments, content)| {
        let function = json!({"name": PROBE, "arguments": arguments});
        let call = json!({"id": "call00001", "type": "function", "function": function});
        let turn = json!({"role": "assistant", "content": content, "tool_calls": [call]});
        text_before_probe(template, &json!({"messages": [greeting(), turn]}))
    })
}

fn greeting() -> Value {
    json!({"role": "user", "content": "Hi"})
}

fn text_before_probe(template: &ChatTemplate, variables: &Value) -> Option<String> {
    let text = template.render(variables.as_object()?).ok()?;
    Some(text.split_once(PROBE)?.0.to_owned())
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
