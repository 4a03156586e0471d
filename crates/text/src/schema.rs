//! What both the reply parser and the grammars read from a JSON schema: references and types.

use std::collections::{BTreeMap, HashSet};
use std::ops::{BitAnd, BitOr, Not};

use percent_encoding::percent_decode_str;
use serde_json::Value;

/// References can form cycles and multiply, so the search for the arguments' types is bounded.
const MAX_DEPTH: usize = 12;
const MAX_STEPS: usize = 1 << 20;

/// The part of `root` that a local `$ref` names.
pub(crate) fn resolve<'a>(root: &'a Value, reference: &Value) -> Option<&'a Value> {
    root.pointer(&percent_decode_str(reference.as_str()?.strip_prefix('#')?).decode_utf8().ok()?)
}

/// A set of JSON types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Types(u8);

impl Types {
    pub const NONE: Self = Self(0);
    pub const NULL: Self = Self(1);
    pub const BOOLEAN: Self = Self(2);
    pub const INTEGER: Self = Self(4);
    /// A number that is written with a point or an exponent.
    pub const FRACTION: Self = Self(8);
    pub const NUMBER: Self = Self(4 | 8);
    pub const STRING: Self = Self(16);
    pub const ARRAY: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const ALL: Self = Self(127);

    /// From the value of a schema's `type`.
    pub fn named(names: &Value) -> Option<Self> {
        let names = names.as_array().map_or(std::slice::from_ref(names), Vec::as_slice);
        names.iter().try_fold(Self::NONE, |types, name| {
            let named = match name.as_str()? {
                "null" => Self::NULL,
                "boolean" => Self::BOOLEAN,
                "integer" => Self::INTEGER,
                "number" => Self::NUMBER,
                "string" => Self::STRING,
                "array" => Self::ARRAY,
                "object" => Self::OBJECT,
                _ => return None,
            };
            Some(types | named)
        })
    }

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(_) => Self::NUMBER,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    /// Whether the sets overlap.
    pub fn has(self, other: Self) -> bool {
        self & other != Self::NONE
    }

    /// At least the types of all values that match `schema`.
    fn allowed_by(schema: &Value, root: &Value, depth: usize, steps: &mut usize) -> Self {
        *steps += 1 + ["type", "enum", "allOf", "anyOf", "oneOf"]
            .map(|key| schema[key].as_array().map_or(0, Vec::len))
            .iter()
            .sum::<usize>();
        if depth > MAX_DEPTH || *steps > MAX_STEPS {
            return Self::ALL;
        }
        if *schema == false || schema["not"].as_object().is_some_and(|fields| fields.is_empty()) {
            return Self::NONE;
        }
        let mut types = Self::named(&schema["type"]).unwrap_or(Self::ALL);
        let constant = schema.get("const").map(std::slice::from_ref);
        if let Some(values) = constant.or(schema["enum"].as_array().map(Vec::as_slice)) {
            types = types & values.iter().map(Self::of).fold(Self::NONE, Self::bitor);
        }
        let mut of_part = |part| Self::allowed_by(part, root, depth + 1, steps);
        for part in resolve(root, &schema["$ref"]).into_iter().chain(items(&schema["allOf"])) {
            types = types & of_part(part);
        }
        for branches in ["anyOf", "oneOf"].iter().filter_map(|key| schema[key].as_array()) {
            types = types & branches.iter().map(&mut of_part).fold(Self::NONE, Self::bitor);
        }
        types
    }
}

impl BitOr for Types {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Types {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Not for Types {
    type Output = Self;

    fn not(self) -> Self {
        Self(!self.0 & Self::ALL.0)
    }
}

/// The types of a tool's arguments. Between tags, only they tell the string `2` from the number.
/// `None` stands for an argument of which the schema says nothing.
#[derive(Debug, Default)]
pub(crate) struct ArgumentTypes {
    pub listed: BTreeMap<String, Option<Types>>,
    pub unlisted: Option<Types>,
}

impl ArgumentTypes {
    /// Gathers the properties of every schema that applies to the arguments as a whole.
    pub fn new(root: &Value) -> Self {
        let mut steps = 0;
        let mut add = |known: &mut Option<Types>, schema: &Value| {
            let annotates = |key: &String| matches!(&**key, "description" | "title" | "default" | "examples");
            let is_silent = schema.as_object().is_none_or(|fields| fields.keys().all(annotates));
            if !is_silent {
                *known = Some(known.unwrap_or(Types::NONE) | Types::allowed_by(schema, root, 0, &mut steps));
            }
        };
        let (mut table, mut pending, mut seen) = (Self::default(), vec![root], HashSet::new());
        while let Some(schema) = pending.pop() {
            if !seen.insert(std::ptr::from_ref(schema)) {
                continue;
            }
            for (key, property) in schema["properties"].as_object().into_iter().flatten() {
                add(table.listed.entry(key.clone()).or_default(), property);
            }
            let others = ["additionalProperties", "unevaluatedProperties"].map(|key| &schema[key]);
            for property in values(&schema["patternProperties"]).chain(others) {
                add(&mut table.unlisted, property);
            }
            pending.extend(resolve(root, &schema["$ref"]));
            pending.extend(["allOf", "anyOf", "oneOf"].iter().flat_map(|key| items(&schema[key])));
            pending.extend(["then", "else"].iter().filter_map(|key| schema.get(key)));
            pending.extend(["dependentSchemas", "dependencies"].iter().flat_map(|key| values(&schema[key])));
        }
        table
    }

    pub fn of(&self, key: &str) -> Option<Types> {
        self.listed.get(key).copied().unwrap_or(self.unlisted)
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn values(map: &Value) -> impl Iterator<Item = &Value> {
    map.as_object().into_iter().flat_map(|fields| fields.values())
}
