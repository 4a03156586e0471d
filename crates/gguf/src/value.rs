//! Metadata values and their encoding.

use std::fmt;

use crate::bytes::Bytes;
use crate::error::Problem;
use crate::limits;
use crate::reader::Reader;

/// Declares the types once; `$id` is the number that the file gives each.
macro_rules! values {
    ($($number:ident($type:ty) = $id:literal),*) => {
        /// The type of a [`Value`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum ValueType { $($number = $id,)* Bool = 7, String = 8, Array = 9 }

        /// A metadata value, as wide as the file has it.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Value { $($number($type),)* Bool(bool), String(String), Array(Array) }

        impl ValueType {
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$number => stringify!($type),)*
                    Self::Bool => "bool",
                    Self::String => "string",
                    Self::Array => "array",
                }
            }

            pub(crate) fn read(reader: &mut Reader) -> Result<Self, Problem> {
                match reader.u32()? {
                    $($id => Ok(Self::$number),)*
                    7 => Ok(Self::Bool),
                    8 => Ok(Self::String),
                    9 => Ok(Self::Array),
                    id => Err(Problem::Damaged(format!("a key has the unknown value type {id}"))),
                }
            }

            fn fixed_size(self) -> Option<usize> {
                match self {
                    $(Self::$number => Some(size_of::<$type>()),)*
                    Self::Bool => Some(1),
                    Self::String | Self::Array => None,
                }
            }
        }

        impl Value {
            pub fn value_type(&self) -> ValueType {
                match self {
                    $(Self::$number(_) => ValueType::$number,)*
                    Self::Bool(_) => ValueType::Bool,
                    Self::String(_) => ValueType::String,
                    Self::Array(_) => ValueType::Array,
                }
            }

            pub(crate) fn read(value_type: ValueType, reader: &mut Reader) -> Result<Self, Problem> {
                Ok(match value_type {
                    $(ValueType::$number => Self::$number(<$type>::from_le_bytes(reader.array()?)),)*
                    ValueType::Bool => Self::Bool(reader.array()? != [0]),
                    // A description cut in mid-character must not cost the user the model.
                    ValueType::String => Self::String(String::from_utf8_lossy(reader.string()?).into()),
                    ValueType::Array => Self::Array(Array::read(reader, 1)?),
                })
            }

            pub(crate) fn write(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$number(number) => out.extend(number.to_le_bytes()),)*
                    Self::Bool(flag) => out.push(u8::from(*flag)),
                    Self::String(text) => write_string(text, out),
                    Self::Array(array) => array.write(out),
                }
            }
        }

        /// One short line: strings are quoted and escaped, and long strings and arrays are cut.
        impl fmt::Display for Value {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                match self {
                    $(Self::$number(number) => write!(f, "{number:?}"),)*
                    Self::Bool(flag) => flag.fmt(f),
                    Self::String(text) => match text.char_indices().nth(SHOWN_CHARACTERS) {
                        Some((end, _)) => write!(f, "{:?}… ({} bytes)", &text[..end], text.len()),
                        None => write!(f, "{text:?}"),
                    },
                    Self::Array(array) => array.fmt(f),
                }
            }
        }

        conversions!($($number($type),)* Bool(bool), String(String), String(&str), Array(Array));
    };
}

macro_rules! conversions {
    ($($variant:ident($type:ty)),*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }

        impl From<Vec<$type>> for Value {
            fn from(items: Vec<$type>) -> Self {
                Self::Array(Array::encode(ValueType::$variant, items.into_iter().map(Self::from)))
            }
        }
    )*};
}

values! {
    U8(u8) = 0, I8(i8) = 1, U16(u16) = 2, I16(i16) = 3, U32(u32) = 4, I32(i32) = 5, F32(f32) = 6,
    U64(u64) = 10, I64(i64) = 11, F64(f64) = 12
}

const SHOWN_CHARACTERS: usize = 60;
const SHOWN_ELEMENTS: usize = 8;

pub(crate) fn write_string(text: &str, out: &mut Vec<u8>) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

/// Values of one type. They stay encoded, so that opening a vocabulary allocates nothing per token.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    element_type: ValueType,
    len: usize,
    encoded: Bytes,
}

impl Array {
    pub fn element_type(&self) -> ValueType {
        self.element_type
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Value> {
        let mut reader = Reader::new(&self.encoded);
        (0..self.len).map(move |_| Value::read(self.element_type, &mut reader).expect("checked when read"))
    }

    /// The elements as they lie in the file, if they are strings.
    pub(crate) fn strings(&self) -> Option<impl Iterator<Item = &[u8]>> {
        let mut reader = Reader::new(&self.encoded);
        let strings = (0..self.len).map(move |_| reader.string().expect("checked when read"));
        (self.element_type == ValueType::String || self.is_empty()).then_some(strings)
    }

    fn encode(element_type: ValueType, items: impl ExactSizeIterator<Item = Value>) -> Self {
        let (len, mut encoded) = (items.len(), Vec::new());
        items.for_each(|item| item.write(&mut encoded));
        Self { element_type, len, encoded: encoded.into() }
    }

    fn read(reader: &mut Reader, depth: u64) -> Result<Self, Problem> {
        Problem::check_limit("the nesting of arrays", depth, limits::ARRAY_DEPTH)?;
        let element_type = ValueType::read(reader)?;
        let len = reader.count("the length of an array", limits::ARRAY_LEN)?;
        let start = reader.position();
        match element_type.fixed_size() {
            Some(size) => reader.take(len * size).map(drop)?,
            None if element_type == ValueType::String => {
                (0..len).try_for_each(|_| reader.string().map(drop))?
            }
            None => (0..len).try_for_each(|_| Self::read(reader, depth + 1).map(drop))?,
        }
        Ok(Self { element_type, len, encoded: reader.since(start) })
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.extend((self.element_type as u32).to_le_bytes());
        out.extend((self.len as u64).to_le_bytes());
        out.extend(&*self.encoded);
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let shown: Vec<_> = self.iter().take(SHOWN_ELEMENTS).map(|item| item.to_string()).collect();
        if shown.len() < self.len {
            write!(f, "[{}, …] ({} elements)", shown.join(", "), self.len)
        } else {
            write!(f, "[{}]", shown.join(", "))
        }
    }
}
