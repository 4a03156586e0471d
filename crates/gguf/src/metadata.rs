//! The key-value table of a file, with typed look-up.

use indexmap::IndexMap;

use crate::error::{Error, Result};
use crate::value::{Array, Value};

/// Keys and values, in the order of the file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(IndexMap<String, Value>);

impl Metadata {
    pub fn new() -> Self {
        Self::default()
    }

    /// The value of `key` as a `T`; an error if it is there and is no `T`.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.value(key) else { return Ok(None) };
        let wrong =
            || Error::WrongType { key: key.into(), expected: T::expected(), found: value.to_string() };
        T::from_value(value).map(Some).ok_or_else(wrong)
    }

    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| Error::MissingKey { key: key.into() })
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    pub fn contains(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// Appends the key, or replaces its value in place and returns the old one.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<Value>) -> Option<Value> {
        self.0.insert(key.into(), value.into())
    }

    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.0.shift_remove(key)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }
}

/// A type that metadata can be read as. Converters disagree about widths, so any number is
/// accepted that the type holds exactly, and any number at all as a float.
pub trait FromValue<'a>: Sized {
    /// The type in words, for error messages.
    fn expected() -> String;
    fn from_value(value: &'a Value) -> Option<Self>;
}

fn integer(value: &Value) -> Option<i128> {
    let integral = |number: f64| (number.fract() == 0.0).then_some(number as i128);
    match *value {
        Value::U8(number) => Some(number.into()),
        Value::I8(number) => Some(number.into()),
        Value::U16(number) => Some(number.into()),
        Value::I16(number) => Some(number.into()),
        Value::U32(number) => Some(number.into()),
        Value::I32(number) => Some(number.into()),
        Value::U64(number) => Some(number.into()),
        Value::I64(number) => Some(number.into()),
        Value::F32(number) => integral(number.into()),
        Value::F64(number) => integral(number),
        Value::Bool(_) | Value::String(_) | Value::Array(_) => None,
    }
}

fn float(value: &Value) -> Option<f64> {
    match *value {
        Value::F32(number) => Some(number.into()),
        Value::F64(number) => Some(number),
        _ => integer(value).map(|number| number as f64),
    }
}

fn flag(value: &Value) -> Option<bool> {
    match *value {
        Value::Bool(flag) => Some(flag),
        _ => integer(value).filter(|number| matches!(number, 0 | 1)).map(|number| number == 1),
    }
}

fn text(value: &Value) -> Option<&str> {
    if let Value::String(text) = value { Some(text) } else { None }
}

fn array(value: &Value) -> Option<&Array> {
    if let Value::Array(array) = value { Some(array) } else { None }
}

macro_rules! from_value {
    ($($type:ty, $expected:expr, |$value:ident| $convert:expr;)*) => {$(
        impl<'a> FromValue<'a> for $type {
            fn expected() -> String {
                $expected.into()
            }

            fn from_value($value: &'a Value) -> Option<Self> {
                $convert
            }
        }
    )*};
}

macro_rules! integers {
    ($($type:ty),*) => {$(from_value! {
        $type, format!("an integer from {} to {}", Self::MIN, Self::MAX), |v| integer(v)?.try_into().ok();
    })*};
}

macro_rules! arrays {
    ($($type:ty),*) => {$(from_value! {
        Vec<$type>, format!("an array, each element {}", <$type>::expected()),
            |v| array(v)?.iter().map(|item| <$type>::from_value(&item)).collect();
    })*};
}

integers!(u8, u32, i32, u64, i64, usize);
arrays!(u8, u32, i32, u64, i64, usize, f32, f64, bool, String);
from_value! {
    f32, "a number", |v| float(v).map(|number| number as f32);
    f64, "a number", |v| float(v);
    bool, "true or false", |v| flag(v);
    &'a str, "a string", |v| text(v);
    String, "a string", |v| text(v).map(Self::from);
    Vec<&'a [u8]>, "an array of strings", |v| Some(array(v)?.strings()?.collect());
    Vec<&'a str>, "an array of UTF-8 strings",
        |v| array(v)?.strings()?.map(|bytes| str::from_utf8(bytes).ok()).collect();
}
