//! The tools that a conversation offers.

use serde_json::{Value, json};

use crate::{Error, Result};

/// How far `$ref` and `anyOf` are followed to learn an argument's type. They can form cycles.
const MAX_SCHEMAS_VISITED: usize = 256;
/// Each result of a call gets a copy of its name.
pub(crate) const MAX_NAME_BYTES: usize = 512;

#[derive(Debug)]
pub(crate) struct Tool {
    pub name: String,
    /// The JSON schema of the arguments.
    pub parameters: Value,
    /// Arguments must match the schema even when the model chose to call.
    pub strict: bool,
}

impl Tool {
    /// From OpenAI's `{"type": "function", "function": {...}}`.
    pub fn parse(index: usize, definition: &Value) -> Result<Self> {
        let invalid = |rest: &str| Error::Invalid(format!("tools[{index}].{rest}"));
        if definition["type"] != "function" {
            return Err(invalid("type must be \"function\""));
        }
        let function = &definition["function"];
        let is_plain = |c: char| c.is_alphanumeric() || "_-.:/".contains(c);
        let name = function["name"].as_str().filter(|name| !name.is_empty() && name.chars().all(is_plain));
        let name = name.ok_or_else(|| invalid("function.name must be made of letters, digits and _-.:/"))?;
        if name.len() > MAX_NAME_BYTES {
            return Err(invalid(&format!("function.name must have at most {MAX_NAME_BYTES} bytes")));
        }
        let mut parameters = match &function["parameters"] {
            Value::Null => json!({"properties": {}}),
            schema @ Value::Object(_) if schema["type"].is_null() || schema["type"] == "object" => {
                schema.clone()
            }
            _ => return Err(invalid("function.parameters must be the JSON schema of an object")),
        };
        parameters["type"] = "object".into();
        Ok(Self { name: name.to_owned(), parameters, strict: function["strict"] == true })
    }

    /// The schema that a local `$ref` names.
    pub fn resolve(&self, reference: &Value) -> Option<&Value> {
        self.parameters.pointer(reference.as_str()?.strip_prefix('#')?)
    }

    /// The JSON types that an argument may have; none if the schema does not say.
    pub fn types_of(&self, key: &str) -> Vec<&str> {
        let mut types = Vec::new();
        let mut schemas = vec![&self.parameters["properties"][key]];
        for _ in 0..MAX_SCHEMAS_VISITED {
            let Some(schema) = schemas.pop() else { break };
            types.extend(declared_types(schema));
            types.extend(
                listed_values(schema).into_iter().flatten().map(|value| -> &str { type_name(value) }),
            );
            schemas.extend(self.resolve(&schema["$ref"]));
            schemas.extend(
                ["anyOf", "oneOf", "allOf"].iter().filter_map(|key| schema[key].as_array()).flatten(),
            );
        }
        types.sort_unstable();
        types.dedup();
        types
    }
}

/// The names in a schema's `type`.
pub(crate) fn declared_types(schema: &Value) -> Vec<&str> {
    let names = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    names.iter().filter_map(Value::as_str).collect()
}

/// The values of a schema's `const` or `enum`.
pub(crate) fn listed_values(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

pub(super) fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
