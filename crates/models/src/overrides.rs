//! Changes to a file's metadata, in the syntax of llama.cpp's `--override-kv`.

use dacapo_gguf::{Metadata, Value};

use crate::{Error, Result};

/// A key's new value, or its removal.
pub struct Override<'a> {
    key: &'a str,
    value: Option<Value>,
}

impl<'a> Override<'a> {
    /// Reads `KEY=TYPE:VALUE`, or `KEY=` for a removal.
    pub fn parse(text: &'a str) -> Result<Self> {
        let invalid = || Error::Override(text.chars().take(200).collect());
        let (key, typed) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or_else(invalid)?;
        let value = match typed.split_once(':') {
            None if typed.is_empty() => return Ok(Self { key, value: None }),
            Some(("int", number)) => number.parse().ok().map(Value::I64),
            Some(("float", number)) => number.parse().ok().map(Value::F64),
            Some(("bool", flag)) => flag.parse().ok().map(Value::Bool),
            Some(("str", text)) => Some(text.into()),
            _ => None,
        };
        Ok(Self { key, value: Some(value.ok_or_else(invalid)?) })
    }

    /// The key, unless it is being removed.
    pub fn key_to_set(&self) -> Option<&'a str> {
        self.value.is_some().then_some(self.key)
    }

    pub fn apply(&self, metadata: &mut Metadata) {
        match &self.value {
            Some(value) => metadata.insert(self.key, value.clone()),
            None => metadata.remove(self.key),
        };
    }
}

/// Whether `key` starts as the keys do that are read for a model with this metadata.
pub fn is_key_of(metadata: &Metadata, key: &str) -> bool {
    let prefix = key.split('.').next();
    matches!(prefix, Some("general" | "tokenizer"))
        || prefix == metadata.get::<&str>("general.architecture").ok().flatten()
}
