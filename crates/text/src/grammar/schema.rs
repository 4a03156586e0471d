//! JSON schemas as Lark rules.

use serde_json::{Value, json};

use crate::{Error, Result};

/// What llama.cpp allows between JSON tokens. Without a bound a model can emit whitespace for ever.
const WHITESPACE: &str = r" |\n{1,2}[ \t]{0,20}";

/// The body of a rule for JSON that matches `schema`. If `lenient`, keywords that cannot be enforced
/// are ignored, and otherwise they fail the compilation.
pub(super) fn json_rule(schema: &Value, lenient: bool) -> Result<String> {
    let text = schema.to_string();
    super::check_size(text.len())?;
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        Value::Bool(true) => json!({}),
        _ => return Err(Error::Grammar("a JSON schema must be an object".into())),
    };
    if !text.contains("\"allOf\"") && !text.contains("\"oneOf\"") {
        close_objects(&mut schema);
    }
    schema["x-guidance"] = json!({"whitespace_pattern": WHITESPACE, "lenient": lenient});
    Ok(format!("%json {schema}"))
}

/// As in llama.cpp, an object that lists its properties gets no others unless it asks for them.
/// This narrows what is valid, so it leaves alone the schemas whose parts add properties to each other.
fn close_objects(schema: &mut Value) {
    let Some(fields) = schema.as_object_mut() else { return };
    let listed = fields.get("properties").and_then(Value::as_object);
    if listed.is_some() && (fields.contains_key("anyOf") || fields.contains_key("$ref")) {
        return;
    }
    let mut required =
        fields.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
    if listed.is_some_and(|listed| required.all(|key| listed.contains_key(key)))
        && !fields.contains_key("minProperties")
    {
        fields.entry("additionalProperties").or_insert(false.into());
    }
    for (key, value) in fields {
        match (key.as_str(), value) {
            ("properties" | "$defs" | "definitions", Value::Object(schemas)) => {
                schemas.values_mut().for_each(close_objects)
            }
            ("anyOf" | "prefixItems", Value::Array(schemas)) => schemas.iter_mut().for_each(close_objects),
            ("items" | "additionalProperties", schema) => close_objects(schema),
            _ => {}
        }
    }
}
