//! The keywords that constrain a value directly, each as the values that pass it or those that fail it.

use std::rc::Rc;

use serde_json::Value;

use super::numbers::{self, Decimal};
use super::values::{ANY, Array, Count, NOTHING, Object, Term, Test, Values, canonical};
use super::{formats, pattern};
use crate::grammar::regexes::{Regex, Regexes};
use crate::schema::Types;

/// Why a keyword cannot be enforced.
pub(super) struct Unenforceable(pub &'static str);

pub(super) const MALFORMED: Unenforceable = Unenforceable("its value has the wrong form");
const TOO_MANY_DIGITS: Unenforceable = Unenforceable("it needs numbers of at most 400 digits");

type Result<T> = std::result::Result<T, Unenforceable>;

/// The type that a keyword applies to. Values of other types pass it. None for annotations, for unknown
/// keywords, and for those such as `then` that are read with another.
fn subject(name: &str) -> Option<Types> {
    Some(match name {
        "type" | "const" | "enum" | "$ref" | "$dynamicRef" | "$recursiveRef" | "not" | "if" | "allOf"
        | "anyOf" | "oneOf" => Types::ALL,
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf" => Types::NUMBER,
        "minLength" | "maxLength" | "pattern" | "format" => Types::STRING,
        "items" | "prefixItems" | "additionalItems" | "unevaluatedItems" | "minItems" | "maxItems"
        | "uniqueItems" | "contains" => Types::ARRAY,
        "properties"
        | "patternProperties"
        | "additionalProperties"
        | "unevaluatedProperties"
        | "propertyNames"
        | "required"
        | "minProperties"
        | "maxProperties"
        | "dependentRequired"
        | "dependentSchemas"
        | "dependencies" => Types::OBJECT,
        _ => return None,
    })
}

pub(super) fn constrains(name: &str) -> bool {
    subject(name).is_some()
}

/// The values that pass the keyword `name` of `schema` if `holds`, and otherwise those that fail it.
pub(super) fn expand<'a>(
    schema: &'a Value,
    name: &str,
    holds: bool,
    regexes: &mut Regexes,
) -> Result<Values<'a>> {
    let value = &schema[name];
    let mut values = Values::of_types(if holds { Types::ALL } else { Types::NONE }, regexes);
    match (subject(name), name) {
        (Some(Types::NUMBER), _) => {
            values.numbers = number(schema, name, holds, regexes)?.unwrap_or(values.numbers)
        }
        (Some(Types::STRING), _) => match string(name, value, regexes)? {
            Some(passing) if holds => values.strings = passing,
            Some(passing) => values.strings = regexes.without(regexes.any_text, passing),
            None => {}
        },
        (Some(Types::ARRAY), _) => values.arrays = arrays(schema, name, holds)?,
        (Some(Types::OBJECT), _) => values.objects = objects(schema, name, holds, regexes)?,
        (_, "type") => {
            let types = Types::named(value).ok_or(MALFORMED)?;
            values = Values::of_types(if holds { types } else { !types }, regexes);
        }
        (_, "const" | "enum") => {
            let list = if name == "const" {
                std::slice::from_ref(value)
            } else {
                value.as_array().ok_or(MALFORMED)?
            };
            values = if holds { listed(list, regexes)? } else { unlisted(list, regexes)? };
        }
        _ => return Err(Unenforceable("only \"$ref\" is supported")),
    }
    Ok(values)
}

pub(super) fn listed<'a>(list: &'a [Value], regexes: &mut Regexes) -> Result<Values<'a>> {
    let numbers: Vec<String> = decimals(list)?.iter().map(Decimal::to_string).collect();
    let equal = |value| Term(Test::Equals, value);
    let arrays = list.iter().filter_map(Value::as_array).map(|items| Array {
        prefix: items.iter().map(|item| vec![equal(item)]).collect(),
        count: Count::exactly(items.len()),
        ..Array::default()
    });
    let objects = list.iter().filter_map(Value::as_object).map(|fields| Object {
        members: fields.iter().map(|(key, value)| (key.as_str(), equal(value))).collect(),
        required: fields.keys().map(String::as_str).collect(),
        count: Count::exactly(fields.len()),
        ..Object::default()
    });
    Ok(Values {
        words: [Value::Null, false.into(), true.into()].map(|word| list.contains(&word)),
        numbers: regexes.literals(numbers.iter().map(String::as_str)),
        strings: regexes.literals(list.iter().filter_map(Value::as_str)),
        arrays: arrays.collect(),
        objects: objects.collect(),
        listed: Some(Rc::new(list.iter().map(|value| (canonical(value), value)).collect())),
        narrowed: false,
    })
}

/// Where the list has an array or an object, this leaves out all of that type.
fn unlisted<'a>(list: &'a [Value], regexes: &mut Regexes) -> Result<Values<'a>> {
    let listed = listed(list, regexes)?;
    let numbers: Vec<Regex> = decimals(list)?.iter().map(|number| number.spellings(regexes)).collect();
    let numbers = regexes.or(numbers);
    Ok(Values {
        words: listed.words.map(|is_listed| !is_listed),
        numbers: if numbers == Regex::NO_MATCH { ANY } else { numbers::all_but(numbers, regexes) },
        strings: regexes.without(regexes.any_text, listed.strings),
        arrays: Vec::from_iter(listed.arrays.is_empty().then(Array::default)),
        objects: Vec::from_iter(listed.objects.is_empty().then(Object::default)),
        listed: None,
        narrowed: true,
    })
}

fn decimals(list: &[Value]) -> Result<Vec<Decimal>> {
    list.iter()
        .filter(|value| value.is_number())
        .map(|value| Decimal::new(value).ok_or(TOO_MANY_DIGITS))
        .collect()
}

fn number(schema: &Value, name: &str, holds: bool, regexes: &mut Regexes) -> Result<Option<Regex>> {
    // Draft 4 and OpenAPI 3.0 write `"minimum": 0, "exclusiveMinimum": true`.
    if schema[name].is_boolean() && name.starts_with("exclusive") {
        return Ok(None);
    }
    let limit = Decimal::new(&schema[name]).ok_or(TOO_MANY_DIGITS)?;
    let (is_lower, inclusive) = match name {
        "minimum" => (true, schema["exclusiveMinimum"] != true),
        "maximum" => (false, schema["exclusiveMaximum"] != true),
        "exclusiveMinimum" => (true, false),
        "exclusiveMaximum" => (false, false),
        _ if !holds => return Err(Unenforceable("it is negated")),
        _ => {
            let unusable = Unenforceable("it needs a positive number of at most 8 digits");
            return limit.multiples(regexes).ok_or(unusable).map(Some);
        }
    };
    let inclusive = inclusive == holds;
    Ok(Some(if is_lower == holds {
        limit.above(inclusive, regexes)
    } else {
        limit.below(inclusive, regexes)
    }))
}

/// The strings that pass, or none if all do.
fn string(name: &str, value: &Value, regexes: &mut Regexes) -> Result<Option<Regex>> {
    let source = match name {
        "pattern" => Some(value.as_str().ok_or(MALFORMED)?.to_owned()),
        "format" => value.as_str().and_then(formats::pattern),
        _ => {
            let (length, character) =
                (u32::try_from(count(value)?).unwrap_or(u32::MAX), regexes.fixed("(?s:.)"));
            return Ok(Some(match name {
                "minLength" => regexes.repeat(character, length, None),
                _ => regexes.repeat(character, 0, Some(length)),
            }));
        }
    };
    source.map(|source| pattern::compile(&source, regexes).map_err(Unenforceable)).transpose()
}

fn arrays<'a>(schema: &'a Value, name: &str, holds: bool) -> Result<Vec<Array<'a>>> {
    let value = &schema[name];
    // Before draft 2020-12, `items` was the prefix if it was a list, and `additionalItems` the rest.
    let prefix =
        schema["prefixItems"].as_array().or(schema["items"].as_array()).map_or(&[][..], Vec::as_slice);
    let failing_at = |index: usize, schema| Array {
        prefix: (0..=index)
            .map(|at| Vec::from_iter((at == index).then_some(Term(Test::Fails, schema))))
            .collect(),
        count: Count::at_least(index as u64 + 1),
        ..Array::default()
    };
    let mut array = Array::default();
    match name {
        "minItems" | "maxItems" => {
            return Ok(Vec::from_iter(bound(name, value, holds)?.map(|count| Array { count, ..array })));
        }
        "uniqueItems" if *value == false => {}
        "additionalItems" if !schema["items"].is_array() => {}
        "prefixItems" | "items" if value.is_array() && holds => {
            array.prefix = prefix.iter().map(|item| vec![Term(Test::Matches, item)]).collect();
        }
        "prefixItems" | "items" if value.is_array() => {
            let first_items = prefix.iter().take(64).enumerate();
            return Ok(first_items.map(|(index, item)| failing_at(index, item)).collect());
        }
        "items" | "additionalItems" if holds => {
            (array.prefix, array.items) = (vec![Vec::new(); prefix.len()], vec![Term(Test::Matches, value)]);
        }
        // Of the arrays that fail, these are the ones whose first such item does.
        "items" | "additionalItems" => return Ok(vec![failing_at(prefix.len(), value)]),
        "uniqueItems" if holds => array.unique = true,
        "prefixItems" => return Err(MALFORMED),
        _ => return Err(Unenforceable(if holds { "no grammar here expresses it" } else { "it is negated" })),
    }
    Ok(Vec::from_iter(holds.then_some(array)))
}

fn objects<'a>(schema: &'a Value, name: &str, holds: bool, regexes: &mut Regexes) -> Result<Vec<Object<'a>>> {
    let (value, own) = (&schema[name], vec![Term(Test::Matches, schema)]);
    let mut object = Object::default();
    match name {
        "minProperties" | "maxProperties" => {
            return Ok(Vec::from_iter(bound(name, value, holds)?.map(|count| Object { count, ..object })));
        }
        "required" if holds => object.required = names(value)?,
        "required" => {
            let lacking = |key| Object { members: vec![(key, NOTHING)], ..Object::default() };
            return Ok(names(value)?.into_iter().map(lacking).collect());
        }
        "properties" if holds => object.schemas = value.as_object().map(|_| own).ok_or(MALFORMED)?,
        "properties" => {
            let failing = |(key, schema): (&'a String, _)| Object {
                members: vec![(key, Term(Test::Fails, schema))],
                required: vec![key],
                ..Object::default()
            };
            return Ok(value.as_object().ok_or(MALFORMED)?.iter().map(failing).collect());
        }
        "patternProperties" if holds => {
            for source in value.as_object().ok_or(MALFORMED)?.keys() {
                pattern::compile(source, regexes).map_err(Unenforceable)?;
            }
            object.schemas = own;
        }
        "additionalProperties" if holds => object.others.push((own, Term(Test::Matches, value))),
        "propertyNames" if holds => object.names.push(Term(Test::Matches, value)),
        // To fail these, an object would need a key that nothing lists.
        "additionalProperties" | "unevaluatedProperties" => {}
        _ => return Err(Unenforceable("it is negated")),
    }
    Ok(Vec::from_iter(holds.then_some(object)))
}

pub(super) fn names(list: &Value) -> Result<Vec<&str>> {
    list.as_array().and_then(|names| names.iter().map(Value::as_str).collect()).ok_or(MALFORMED)
}

/// None if no count can fail it.
fn bound(name: &str, value: &Value, holds: bool) -> Result<Option<Count>> {
    let count = count(value)?;
    Ok(match (name.starts_with("min"), holds) {
        (true, true) => Some(Count::at_least(count)),
        (true, false) => count.checked_sub(1).map(Count::at_most),
        (false, true) => Some(Count::at_most(count)),
        (false, false) => count.checked_add(1).map(Count::at_least),
    })
}

fn count(value: &Value) -> Result<u64> {
    let whole = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
    whole.map(|count| count as u64).ok_or(MALFORMED)
}
