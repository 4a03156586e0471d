//! The kinds of tool in OpenAI's responses.

use serde_json::{Value, json};

use super::lark;
use crate::error::Result;
use crate::fields::Field;
use crate::routes::tools::{Address, CUSTOM_INPUT, Tool, ToolKind, Tools, is_direct};

/// The model's name for the client's search among deferred tools.
pub const SEARCH: &str = "tool_search";
/// Each tool of a namespace gets a copy of its name.
const MAX_NAMESPACE_BYTES: usize = 256;

/// The tools of a list that the client runs. `tools` notes what else the list has.
pub fn read(list: &Field, tools: &mut Tools) -> Result<Vec<Tool>> {
    let mut found = Vec::new();
    for definition in list.items()? {
        if definition.value["type"] != "namespace" {
            found.extend(tool(&definition, None, None, tools)?);
            continue;
        }
        let namespace = definition.at("name").require::<&str>()?;
        if namespace.len() > MAX_NAMESPACE_BYTES {
            return Err(definition
                .at("name")
                .error(&format!("must have at most {MAX_NAMESPACE_BYTES} bytes")));
        }
        // A namespace has no entry of its own, so its first tool carries its description.
        let mut preface = definition.at("description").get::<&str>()?.filter(|text| !text.is_empty());
        for member in definition.at("tools").items()? {
            found.extend(tool(&member, Some(namespace), preface.take(), tools)?);
        }
    }
    Ok(found)
}

fn tool(
    definition: &Field,
    namespace: Option<&str>,
    preface: Option<&str>,
    tools: &mut Tools,
) -> Result<Option<Tool>> {
    let parameters = || definition.at("parameters").value.clone();
    let (kind, name, parameters) = match definition.at("type").require()? {
        "function" if is_direct(definition)? => {
            (ToolKind::Function, definition.at("name").require()?, parameters())
        }
        "custom" if is_direct(definition)? => {
            (ToolKind::Custom, definition.at("name").require()?, custom_parameters(&definition.at("format"))?)
        }
        "tool_search" if definition.value["execution"] == "client" => {
            tools.can_search = true;
            (ToolKind::Search, SEARCH, parameters())
        }
        _ => {
            tools.has_hosted = true;
            return Ok(None);
        }
    };
    let texts: Vec<&str> = preface.into_iter().chain(definition.at("description").get()?).collect();
    let address = Address { kind, namespace: namespace.map(Into::into), name: name.into() };
    Tool::new(address, (!texts.is_empty()).then(|| texts.join("\n\n")), &parameters, definition).map(Some)
}

/// Templates know only functions, so a custom tool's free text becomes the one argument of one.
fn custom_parameters(format: &Field) -> Result<Value> {
    let mut input = json!({"type": "string", "description": "The tool's whole input, as plain text."});
    if format.at("type").get::<&str>()?.is_some_and(|kind| kind != "text") {
        let grammar = format.at("definition").require::<&str>()?;
        let regex = match format.at("syntax").require()? {
            "regex" => Some(grammar.to_owned()),
            "lark" => {
                input["description"] =
                    format!("The tool's whole input, in this Lark grammar:\n{grammar}").into();
                lark::regex(grammar)
            }
            _ => return Err(format.at("syntax").error("must be lark or regex")),
        };
        if let Some(regex) = regex {
            input["pattern"] = format!("^(?:{regex})$").into();
        }
    }
    Ok(json!({"type": "object", "properties": {CUSTOM_INPUT: input}, "required": [CUSTOM_INPUT]}))
}
