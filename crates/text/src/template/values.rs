//! A request's JSON as a template's values.

use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Enumerator, Object, ObjectRepr};
use serde_json::{Map, Value as Json};

/// A template's variables. Clones share the values, and a later value of a name replaces an earlier one.
#[derive(Clone, Default)]
pub(crate) struct Variables(Vec<(Value, Value)>);

impl Variables {
    pub fn of_json(variables: &Map<String, Json>) -> Self {
        Self(pairs(variables).collect())
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.0.push((name.into(), value.into()));
    }

    pub(super) fn to_value(&self) -> Value {
        self.0.iter().cloned().collect()
    }
}

fn pairs(fields: &Map<String, Json>) -> impl Iterator<Item = (Value, Value)> {
    fields.iter().map(|(key, value)| (key.as_str().into(), of_json(value)))
}

fn of_json(json: &Json) -> Value {
    match json {
        Json::Null => ().into(),
        Json::Bool(value) => (*value).into(),
        Json::Number(number) if let Some(whole) = number.as_i64() => whole.into(),
        Json::Number(number) if let Some(whole) = number.as_i128() => whole.into(),
        Json::Number(number) => match number.as_f64() {
            Some(float) if digits(&format!("{float:e}")) == digits(&number.to_string()) => float.into(),
            _ => Value::from_object(LongNumber(number.to_string())),
        },
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => items.iter().map(of_json).collect(),
        Json::Object(fields) => pairs(fields).collect(),
    }
}

/// A number's significant digits.
fn digits(number: &str) -> String {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
}

/// A number with more digits than a float holds. A template can only print it.
#[derive(Debug)]
pub(super) struct LongNumber(pub String);

impl Object for LongNumber {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// A map of a role, content and further `fields`.
pub(crate) fn message(role: &str, content: &str, fields: Option<&Map<String, Json>>) -> Value {
    let (role, content) = (role.into(), content.into());
    match fields {
        None => Value::from_object(ShortMessage { role, content }),
        Some(fields) => {
            [("role".into(), role), ("content".into(), content)].into_iter().chain(pairs(fields)).collect()
        }
    }
}

/// The usual message, in a fraction of a hash map's memory.
#[derive(Debug)]
struct ShortMessage {
    role: Value,
    content: Value,
}

impl Object for ShortMessage {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        match key.as_str()? {
            "role" => Some(self.role.clone()),
            "content" => Some(self.content.clone()),
            _ => None,
        }
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Str(&["role", "content"])
    }
}
