//! Sets of JSON values, with their unions and intersections.
//!
//! Scalars are regular expressions. Arrays and objects name their parts by [`Term`]s, which are expanded only
//! when they are needed, so that a recursive schema has a finite set.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::rc::Rc;

use serde_json::Value;

use super::numbers::{Decimal, INTEGER, NOT_INTEGER};
use crate::grammar::regexes::{Regex, Regexes};
use crate::schema::Types;

/// Every number or every string. derivre drops it from intersections.
pub(crate) const ANY: Regex = Regex::ANY_BYTE_STRING;
pub(crate) const WORDS: [&str; 3] = ["null", "false", "true"];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Test {
    Matches,
    Fails,
    Equals,
}

/// A test against one part of the schema, which is known by its address.
#[derive(Clone, Copy)]
pub(super) struct Term<'a>(pub Test, pub &'a Value);

pub(super) const NOTHING: Term<'static> = {
    static FALSE: Value = Value::Bool(false);
    Term(Test::Matches, &FALSE)
};

impl PartialEq for Term<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0 && std::ptr::eq(self.1, other.1)
    }
}

impl Eq for Term<'_> {}

impl Hash for Term<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0, std::ptr::from_ref(self.1)).hash(state);
    }
}

/// The values that pass all of the terms.
pub(super) type Node<'a> = Vec<Term<'a>>;

#[derive(Clone)]
pub(super) struct Values<'a> {
    /// Which of [`WORDS`].
    pub words: [bool; 3],
    pub numbers: Regex,
    /// Their text, without quotes or escapes.
    pub strings: Regex,
    pub arrays: Vec<Array<'a>>,
    pub objects: Vec<Object<'a>>,
    /// If present, there are no other values than these. Each is under its [`canonical`] text.
    pub listed: Option<Rc<BTreeMap<String, &'a Value>>>,
    /// A negation may have left out values that the schema allows. That is safe for generating them, but
    /// proves nothing about what does not match.
    pub narrowed: bool,
}

/// The least and the most items or properties.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Count {
    pub min: u64,
    pub max: Option<u64>,
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct Array<'a> {
    pub prefix: Vec<Node<'a>>,
    pub items: Node<'a>,
    pub count: Count,
    pub unique: bool,
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct Object<'a> {
    /// The schemas whose `properties` and `patternProperties` apply.
    pub schemas: Node<'a>,
    /// Each term applies to the keys of which the schemas beside it say nothing.
    pub others: Vec<(Node<'a>, Term<'a>)>,
    /// Terms for single keys, should they be present.
    pub members: Vec<(&'a str, Term<'a>)>,
    pub required: Vec<&'a str>,
    pub names: Node<'a>,
    pub count: Count,
}

impl<'a> Values<'a> {
    pub fn of_types(types: Types, regexes: &mut Regexes) -> Self {
        Self {
            words: [Types::NULL, Types::BOOLEAN, Types::BOOLEAN].map(|kind| types.has(kind)),
            numbers: match types & Types::NUMBER {
                Types::NONE => Regex::NO_MATCH,
                Types::INTEGER => regexes.fixed(INTEGER),
                Types::FRACTION => regexes.fixed(NOT_INTEGER),
                _ => ANY,
            },
            strings: if types.has(Types::STRING) { ANY } else { Regex::NO_MATCH },
            arrays: Vec::from_iter(types.has(Types::ARRAY).then(Array::default)),
            objects: Vec::from_iter(types.has(Types::OBJECT).then(Object::default)),
            listed: None,
            narrowed: false,
        }
    }

    /// The number of array and object alternatives.
    pub fn alternatives(&self) -> usize {
        self.arrays.len() + self.objects.len()
    }

    /// A measure of the work to copy it.
    pub fn size(&self) -> usize {
        let of_object = |object: &Object| {
            4 + object.schemas.len()
                + object.others.len()
                + (object.members.len() + object.required.len()) / 8
        };
        let of_array = |array: &Array| 2 + array.prefix.len();
        2 + self.objects.iter().map(of_object).chain(self.arrays.iter().map(of_array)).sum::<usize>()
    }

    pub fn union(branches: &[Rc<Self>], regexes: &mut Regexes) -> Self {
        let listed: Option<Vec<_>> = branches.iter().map(|branch| branch.listed.as_deref()).collect();
        let listed =
            listed.map(|lists| lists.into_iter().flatten().map(|(text, value)| (text.clone(), *value)));
        Self {
            words: [0, 1, 2].map(|word| branches.iter().any(|branch| branch.words[word])),
            numbers: regexes.or(branches.iter().map(|branch| branch.numbers)),
            strings: regexes.or(branches.iter().map(|branch| branch.strings)),
            arrays: distinct(branches.iter().flat_map(|branch| &branch.arrays)),
            objects: distinct(branches.iter().flat_map(|branch| &branch.objects)),
            listed: listed.map(|values| Rc::new(values.collect())),
            narrowed: branches.iter().any(|branch| branch.narrowed),
        }
    }

    pub fn intersection(&self, other: &Self, regexes: &mut Regexes) -> Self {
        // This is how the variants of a discriminated union are told apart, so it has to be cheap.
        if let (Some(own), Some(others)) = (&self.listed, &other.listed)
            && !own.keys().any(|text| others.contains_key(text))
        {
            return Self::of_types(Types::NONE, regexes);
        }
        Self {
            words: [0, 1, 2].map(|word| self.words[word] && other.words[word]),
            numbers: regexes.and(self.numbers, other.numbers),
            strings: regexes.and(self.strings, other.strings),
            arrays: products(&self.arrays, &other.arrays, Array::intersection),
            objects: products(&self.objects, &other.objects, Object::intersection),
            listed: self.listed.clone().or_else(|| other.listed.clone()),
            narrowed: self.narrowed || other.narrowed,
        }
    }
}

impl Default for Count {
    fn default() -> Self {
        Self::at_least(0)
    }
}

impl Count {
    pub fn at_least(min: u64) -> Self {
        Self { min, max: None }
    }

    pub fn exactly(count: usize) -> Self {
        Self { min: count as u64, max: Some(count as u64) }
    }

    pub fn at_most(max: u64) -> Self {
        Self { min: 0, max: Some(max) }
    }

    pub fn and(self, other: Self) -> Self {
        Self { min: self.min.max(other.min), max: self.max.into_iter().chain(other.max).min() }
    }

    pub fn is_possible(self) -> bool {
        self.max.is_none_or(|max| self.min <= max)
    }
}

impl<'a> Array<'a> {
    pub fn item(&self, index: usize) -> &Node<'a> {
        self.prefix.get(index).unwrap_or(&self.items)
    }

    fn intersection(&self, other: &Self) -> Self {
        let indices = 0..self.prefix.len().max(other.prefix.len());
        Self {
            prefix: indices.map(|index| joined(self.item(index), other.item(index))).collect(),
            items: joined(&self.items, &other.items),
            count: self.count.and(other.count),
            unique: self.unique || other.unique,
        }
    }
}

impl<'a> Object<'a> {
    /// The keys that `properties` or `required` name, perhaps more than once.
    pub fn listed_keys(&self) -> impl Iterator<Item = &'a str> {
        let maps = self.schemas.iter().filter_map(|schema| schema.1["properties"].as_object());
        maps.flat_map(|map| map.keys().map(String::as_str)).chain(self.required.iter().copied())
    }

    /// As in llama.cpp, an object that lists its properties gets no others unless it asks for them.
    pub fn is_closed(&self) -> bool {
        let needs_others = self.count.min > 0 && self.count.min > self.listed_keys().count() as u64;
        !self.schemas.is_empty() && self.others.is_empty() && !needs_others
    }

    fn intersection(&self, other: &Self) -> Self {
        Self {
            schemas: joined(&self.schemas, &other.schemas),
            others: joined(&self.others, &other.others),
            members: [&self.members[..], &other.members].concat(),
            required: [&self.required[..], &other.required].concat(),
            names: joined(&self.names, &other.names),
            count: self.count.and(other.count),
        }
    }
}

fn products<T>(left: &[T], right: &[T], combine: fn(&T, &T) -> T) -> Vec<T> {
    left.iter().flat_map(|left| right.iter().map(move |right| combine(left, right))).collect()
}

pub(super) fn joined<T: Clone + PartialEq>(left: &[T], right: &[T]) -> Vec<T> {
    left.iter().chain(right.iter().filter(|item| !left.contains(item))).cloned().collect()
}

fn distinct<'a, T: Clone + PartialEq + 'a>(items: impl Iterator<Item = &'a T>) -> Vec<T> {
    let mut result = Vec::new();
    for item in items {
        if !result.contains(item) {
            result.push(item.clone());
        }
    }
    result
}

/// A text that is the same for values that JSON Schema counts as equal.
pub(crate) fn canonical(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", items.iter().map(canonical).collect::<Vec<_>>().join(",")),
        Value::Object(fields) => {
            let mut fields: Vec<_> =
                fields.iter().map(|(key, value)| format!("{key:?}:{}", canonical(value))).collect();
            fields.sort_unstable();
            format!("{{{}}}", fields.join(","))
        }
        _ => Decimal::new(value).map_or_else(|| value.to_string(), |number| number.to_string()),
    }
}
