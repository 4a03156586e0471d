//! The tools that a conversation offers.

use std::collections::HashSet;
use std::sync::OnceLock;

use serde_json::{Value, json};

use crate::schema::ArgumentTypes;
use crate::{Error, Result};

/// Each result of a call gets a copy of its name.
pub(crate) const MAX_NAME_BYTES: usize = 512;

#[derive(Debug)]
pub(crate) struct Tool {
    pub name: String,
    /// The JSON schema of the arguments.
    pub parameters: Value,
    /// Arguments must match the schema even when the model chose to call.
    pub strict: bool,
    types: OnceLock<ArgumentTypes>,
}

impl Tool {
    pub fn parse_all(definitions: &[Value]) -> Result<Vec<Self>> {
        let parse = |(index, definition)| Self::parse(index, definition);
        let tools: Vec<Self> = definitions.iter().enumerate().map(parse).collect::<Result<_>>()?;
        let mut names = HashSet::new();
        match tools.iter().find(|tool| !names.insert(tool.name.as_str())) {
            Some(tool) => Err(Error::Invalid(format!("tools defines {:?} twice", tool.name))),
            None => Ok(tools),
        }
    }

    /// From OpenAI's `{"type": "function", "function": {...}}`.
    fn parse(index: usize, definition: &Value) -> Result<Self> {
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
        Ok(Self {
            name: name.to_owned(),
            parameters,
            strict: function["strict"] == true,
            types: OnceLock::new(),
        })
    }

    /// It stands in for the arguments of a tool whose schema cannot be enforced.
    pub fn taking_anything() -> Self {
        Self {
            name: String::new(),
            parameters: json!({"type": "object"}),
            strict: false,
            types: OnceLock::new(),
        }
    }

    pub fn argument_types(&self) -> &ArgumentTypes {
        self.types.get_or_init(|| ArgumentTypes::new(&self.parameters))
    }
}
