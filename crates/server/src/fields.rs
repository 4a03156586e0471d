//! Reading a request's JSON so that every error names its field. Null is the same as absent.

use std::ops::RangeInclusive;

use serde::Deserialize;
use serde_json::Value;

use crate::error::{ApiError, Result};

/// A value, and the path by which its client knows it.
#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    path: String,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, path: String::new() }
    }

    pub fn at(&self, key: &str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { value: &self.value[key], path: format!("{}{dot}{key}", self.path) }
    }

    /// The first of several spellings that is present, or else the first.
    pub fn any_of(&self, keys: &[&str]) -> Self {
        self.at(keys.iter().find(|&key| !self.value[key].is_null()).unwrap_or(&keys[0]))
    }

    pub fn is_present(&self) -> bool {
        !self.value.is_null()
    }

    /// `rest` continues a sentence whose subject is the field.
    pub fn error(&self, rest: &str) -> ApiError {
        ApiError::invalid(format!("{} {rest}", self.path))
    }

    pub fn get<T: Deserialize<'a>>(&self) -> Result<Option<T>> {
        Option::deserialize(self.value).map_err(|error| self.error(&format!("has an {error}")))
    }

    pub fn require<T: Deserialize<'a>>(&self) -> Result<T> {
        self.get()?.ok_or_else(|| self.error("is required"))
    }

    pub fn flag(&self) -> Result<bool> {
        Ok(self.get()?.unwrap_or(false))
    }

    /// Also takes `5.0`, which clients without an integer type send.
    pub fn integer(&self, range: RangeInclusive<i64>) -> Result<Option<i64>> {
        let whole = self.value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64);
        match self.value.as_i64().or(whole).filter(|number| range.contains(number)) {
            None if self.is_present() => Err(self.error(&match (*range.start(), *range.end()) {
                (i64::MIN, i64::MAX) => "must be an integer".to_owned(),
                (least, i64::MAX) => format!("must be an integer of at least {least}"),
                (least, most) => format!("must be an integer from {least} to {most}"),
            })),
            number => Ok(number),
        }
    }

    pub fn count(&self, range: RangeInclusive<i64>) -> Result<Option<usize>> {
        Ok(self.integer(range)?.map(|count| count as usize))
    }

    /// A list's items; none if the field is absent.
    pub fn items(&self) -> Result<impl Iterator<Item = Self> + use<'a>> {
        let items = match self.value {
            Value::Null => &[][..],
            Value::Array(items) => items,
            _ => return Err(self.error("must be a list")),
        };
        let path = self.path.clone();
        Ok(items
            .iter()
            .enumerate()
            .map(move |(index, value)| Self { value, path: format!("{path}[{index}]") }))
    }

    /// An object, or nothing.
    pub fn object(self) -> Result<Self> {
        if self.value.is_object() || !self.is_present() {
            Ok(self)
        } else {
            Err(self.error("must be an object"))
        }
    }

    /// A string, or the joined texts of a list of parts; empty if the field is absent.
    pub fn text(&self) -> Result<String> {
        if let Some(text) = self.value.as_str() {
            return Ok(text.to_owned());
        }
        let text = |part: Self| {
            part.value["text"].as_str().ok_or_else(|| part.error("must be text; nothing else is supported"))
        };
        Ok(self.items()?.map(text).collect::<Result<Vec<_>>>()?.join("\n"))
    }

    /// Refuses a field that would change the answer and is not supported, unless it is empty.
    pub fn refuse(&self, remedy: &str) -> Result<()> {
        match self.value {
            Value::Null | Value::Bool(false) => Ok(()),
            Value::String(text) if text.is_empty() => Ok(()),
            Value::Array(items) if items.is_empty() => Ok(()),
            Value::Object(fields) if fields.is_empty() => Ok(()),
            _ => Err(self.error(&format!("is not supported; {remedy}"))),
        }
    }
}
