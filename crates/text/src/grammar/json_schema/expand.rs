//! From a schema to its set of values: the keywords that combine schemas.
//!
//! Every keyword can also be expanded for the values that fail it, which gives `not`, `oneOf` and `if`.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use serde_json::Value;

use super::keywords::{self, Unenforceable};
use super::pattern;
use super::values::{NOTHING, Node, Object, Term, Test, Values, joined};
use crate::Error;
use crate::grammar::regexes::{Regex, Regexes};
use crate::schema::{Types, resolve};

/// Of references and combinators, with no array or object between them.
const MAX_DEPTH: usize = 64;
/// The parser follows all array and object alternatives of a value at once.
const MAX_ALTERNATIVES: usize = 1000;
/// How many levels of properties are searched for what tells the variants of a `oneOf` apart.
const DISCRIMINATOR_DEPTH: usize = 3;

/// The lexer makes new states for each counted character, and could run out of them in a long text.
const MAX_LENIENT_LENGTH: u64 = 4096;

pub(super) enum Problem {
    /// The current keyword cannot be enforced, for this reason.
    Keyword(&'static str),
    /// A schema is defined by itself, with no array or object between.
    Cycle,
    Fatal(Error),
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl From<Unenforceable> for Problem {
    fn from(Unenforceable(reason): Unenforceable) -> Self {
        Self::Keyword(reason)
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        match problem {
            Problem::Keyword(reason) => Self::Grammar(format!("the schema cannot be enforced: {reason}")),
            Problem::Cycle => {
                Self::Grammar(format!("\"$ref\" leads in a circle, or more than {MAX_DEPTH} deep"))
            }
            Problem::Fatal(error) => error,
        }
    }
}

pub(super) type Result<T> = std::result::Result<T, Problem>;

pub(super) struct Expander<'a, 'r> {
    root: &'a Value,
    /// Keywords that cannot be enforced are ignored.
    pub lenient: bool,
    pub regexes: &'r mut Regexes,
    expanded: HashMap<Term<'a>, Rc<Values<'a>>>,
    in_progress: Node<'a>,
    patterns: HashMap<&'a str, Regex>,
}

impl<'a, 'r> Expander<'a, 'r> {
    pub fn new(root: &'a Value, lenient: bool, regexes: &'r mut Regexes) -> Self {
        let (expanded, patterns) = (HashMap::new(), HashMap::new());
        Self { root, lenient, regexes, expanded, in_progress: Vec::new(), patterns }
    }

    /// The same values with fewer terms, so that all references to a definition share its rules.
    pub fn simplified(&self, node: &[Term<'a>]) -> Node<'a> {
        let mut result = Vec::new();
        for &(mut term) in node {
            let only_has = |term: Term, allowed: &str| {
                let keys = term.1.as_object().map(|fields| fields.keys());
                let is_allowed = |key: &String| key == allowed || !keywords::constrains(key);
                term.0 == Test::Matches
                    && (*term.1 == true || keys.is_some_and(|mut keys| keys.all(is_allowed)))
            };
            if only_has(term, "$ref") {
                term.1 = resolve(self.root, &term.1["$ref"]).unwrap_or(term.1);
            }
            if !only_has(term, "") && !result.contains(&term) {
                result.push(term);
            }
        }
        result
    }

    pub fn node(&mut self, node: &[Term<'a>]) -> Result<Values<'a>> {
        let mut values = self.all();
        for &term in node {
            let more = self.term(term)?;
            values = self.intersection(&values, &more)?;
        }
        Ok(values)
    }

    /// The regular expression of a key of `patternProperties`.
    pub fn key_pattern(&mut self, source: &'a str) -> Regex {
        // A pattern that does not compile has been refused already, unless the expansion is lenient.
        let regexes = &mut *self.regexes;
        *self
            .patterns
            .entry(source)
            .or_insert_with(|| pattern::compile(source, regexes).unwrap_or(regexes.any_text))
    }

    /// What applies to a key's value. `key` is none for an unlisted key, and `matched` says which patterns
    /// it matches.
    pub fn member(object: &Object<'a>, key: Option<&str>, matched: &[&str]) -> Node<'a> {
        let covering = |schema: &Term<'a>| {
            let patterns = matched.iter().filter_map(|source| schema.1["patternProperties"].get(source));
            let own = key.and_then(|key| schema.1["properties"].get(key));
            own.into_iter().chain(patterns).map(|schema| Term(Test::Matches, schema)).collect::<Node>()
        };
        let others =
            object.others.iter().filter(|(schemas, _)| schemas.iter().flat_map(covering).next().is_none());
        let members = object.members.iter().filter(|(name, _)| Some(*name) == key);
        let rest = others.map(|(_, term)| *term).chain(members.map(|(_, term)| *term));
        object.schemas.iter().flat_map(covering).chain(rest).collect()
    }

    pub fn listed_member(&mut self, object: &Object<'a>, key: &str) -> Result<Node<'a>> {
        self.regexes.spend(4 + object.schemas.len() + object.members.len() / 8)?;
        let mut matched = Vec::new();
        for source in key_patterns(object) {
            let pattern = self.key_pattern(source);
            matched.extend(self.regexes.matches(pattern, key)?.then_some(source));
        }
        Ok(Self::member(object, Some(key), &matched))
    }

    fn all(&mut self) -> Values<'a> {
        Values::of_types(Types::ALL, self.regexes)
    }

    fn intersection(&mut self, left: &Values<'a>, right: &Values<'a>) -> Result<Values<'a>> {
        check_alternatives(
            left.arrays.len() * right.arrays.len() + left.objects.len() * right.objects.len(),
        )?;
        let compared =
            left.listed.as_ref().filter(|_| right.listed.is_some()).map_or(0, |listed| listed.len());
        let values = left.intersection(right, self.regexes);
        self.regexes.spend(values.size() + compared)?;
        Ok(values)
    }

    fn union(&mut self, branches: &[Rc<Values<'a>>]) -> Result<Values<'a>> {
        let nested = |branch: &Rc<Values>| branch.arrays.len().max(branch.objects.len());
        check_alternatives(branches.iter().map(nested).sum())?;
        let values = Values::union(branches, self.regexes);
        let listed = branches.iter().filter_map(|branch| Some(branch.listed.as_ref()?.len())).sum::<usize>();
        self.regexes.spend(values.size() + values.alternatives().pow(2) / 16 + listed)?;
        Ok(values)
    }

    fn term(&mut self, term: Term<'a>) -> Result<Rc<Values<'a>>> {
        if let Some(values) = self.expanded.get(&term) {
            return Ok(values.clone());
        }
        if self.in_progress.len() == MAX_DEPTH || self.in_progress.contains(&term) {
            return Err(Problem::Cycle);
        }
        self.in_progress.push(term);
        let values = match term {
            Term(Test::Equals, value) => {
                keywords::listed(std::slice::from_ref(value), self.regexes).map_err(Into::into)
            }
            Term(test, schema) => self.schema(schema, test == Test::Matches),
        };
        self.in_progress.pop();
        let values = Rc::new(values?);
        self.expanded.insert(term, values.clone());
        Ok(values)
    }

    fn test(&mut self, schema: &'a Value, holds: bool) -> Result<Rc<Values<'a>>> {
        self.term(Term(if holds { Test::Matches } else { Test::Fails }, schema))
    }

    /// The values that match `schema` if `holds`, and otherwise those that fail it.
    fn schema(&mut self, schema: &'a Value, holds: bool) -> Result<Values<'a>> {
        let fields = match schema {
            Value::Object(fields) => fields,
            Value::Bool(allows) => {
                return Ok(Values::of_types(
                    if *allows == holds { Types::ALL } else { Types::NONE },
                    self.regexes,
                ));
            }
            _ if self.lenient => return Ok(self.all()),
            _ => {
                return Err(Error::Grammar(format!(
                    "a JSON schema must be an object, not {}",
                    excerpt(schema)
                ))
                .into());
            }
        };
        self.regexes.spend(fields.len())?;
        // Clients in typed languages write null for the keywords that they leave out.
        let is_given =
            |name: &&str| fields.get(*name).is_some_and(|value| !value.is_null() || *name == "const");
        // These two look at what the others allow.
        let last = ["oneOf", "unevaluatedProperties"];
        let names = fields
            .keys()
            .map(String::as_str)
            .filter(|name| keywords::constrains(name) && !last.contains(name));

        let (mut values, mut failures) = (self.all(), Vec::new());
        for name in names.chain(last).filter(is_given) {
            let result = match name {
                "oneOf" if holds => self.one_of(&values, &schema[name]),
                "unevaluatedProperties" if holds => Ok(with_unevaluated(values.clone(), &schema[name])),
                _ if holds => {
                    self.keyword(schema, name, true).and_then(|more| self.intersection(&values, &more))
                }
                _ => self.keyword(schema, name, false),
            };
            match result {
                Ok(result) if holds => values = result,
                Ok(result) => failures.push(Rc::new(result)),
                Err(Problem::Keyword(_)) if self.lenient && holds => {}
                Err(Problem::Keyword(_)) if self.lenient => failures.push(Rc::new(self.all())),
                Err(Problem::Keyword(reason)) => return Err(refusal(name, &schema[name], reason).into()),
                Err(problem) => return Err(problem),
            }
        }
        if holds { Ok(values) } else { Ok(Values { narrowed: true, ..self.union(&failures)? }) }
    }

    fn keyword(&mut self, schema: &'a Value, name: &'a str, holds: bool) -> Result<Values<'a>> {
        let value = &schema[name];
        match name {
            "$ref" => {
                let target =
                    resolve(self.root, value).ok_or(Problem::Keyword("it names no part of the schema"))?;
                Ok(Values::clone(&*self.test(target, holds)?))
            }
            "maxLength" if self.lenient && holds && value.as_u64() > Some(MAX_LENIENT_LENGTH) => {
                Ok(self.all())
            }
            "not" => Ok(Values::clone(&*self.test(value, !holds)?)),
            // Of the values that fail a `oneOf`, this leaves out those that match several variants.
            "allOf" | "anyOf" | "oneOf" => {
                let branches = self.branches(value, holds)?;
                if (name == "allOf") != holds {
                    return self.union(&branches);
                }
                branches.iter().try_fold(self.all(), |values, branch| self.intersection(&values, branch))
            }
            "if" => {
                let mut cases = Vec::new();
                for (is_met, outcome) in [(true, "then"), (false, "else")] {
                    let outcome = self.test(schema.get(outcome).unwrap_or(&Value::Bool(true)), holds)?;
                    let condition = self.test(value, is_met)?;
                    cases.push(Rc::new(self.intersection(&condition, &outcome)?));
                }
                self.union(&cases)
            }
            "dependentRequired" | "dependentSchemas" | "dependencies" if holds => self.dependencies(value),
            _ => {
                let values = keywords::expand(schema, name, holds, self.regexes)?;
                self.regexes.spend(values.size())?;
                Ok(values)
            }
        }
    }

    fn branches(&mut self, list: &'a Value, holds: bool) -> Result<Vec<Rc<Values<'a>>>> {
        let list = list.as_array().ok_or(keywords::MALFORMED)?;
        list.iter().map(|branch| self.test(branch, holds)).collect()
    }

    fn dependencies(&mut self, dependencies: &'a Value) -> Result<Values<'a>> {
        let mut values = self.all();
        for (key, consequence) in dependencies.as_object().ok_or(keywords::MALFORMED)? {
            let absent = Object { members: vec![(key, NOTHING)], ..Object::default() };
            let absent = Values { objects: vec![absent], ..self.all() };
            let mut present = Values::of_types(Types::OBJECT, self.regexes);
            present.objects[0].required.push(key);
            if consequence.is_array() {
                present.objects[0].required.extend(keywords::names(consequence)?);
            } else {
                let consequence = self.test(consequence, true)?;
                present = self.intersection(&present, &consequence)?;
            }
            let either = self.union(&[Rc::new(absent), Rc::new(present)])?;
            values = self.intersection(&values, &either)?;
        }
        Ok(values)
    }

    /// The values of `allowed` that match exactly one variant. If that fails, a lenient expansion takes any.
    fn one_of(&mut self, allowed: &Values<'a>, list: &'a Value) -> Result<Values<'a>> {
        let variants = self.branches(list, true)?;
        let exclusive =
            (0..variants.len()).map(|index| self.exclusive(allowed, list, &variants, index).map(Rc::new));
        match exclusive.collect::<Result<Vec<_>>>().and_then(|variants| self.union(&variants)) {
            Ok(values) if !self.is_void(&values, 0)? => Ok(values),
            Ok(_) | Err(Problem::Keyword(_)) if self.lenient => {
                let any = self.union(&variants)?;
                self.intersection(allowed, &any)
            }
            result => result,
        }
    }

    fn exclusive(
        &mut self,
        allowed: &Values<'a>,
        list: &'a Value,
        variants: &[Rc<Values<'a>>],
        index: usize,
    ) -> Result<Values<'a>> {
        let mut values = self.intersection(allowed, &variants[index])?;
        for (other, variant) in variants.iter().enumerate().filter(|(other, _)| *other != index) {
            let mut overlap = self.intersection(&values, variant)?;
            self.drop_void_objects(&mut overlap)?;
            if !variant.narrowed
                && overlap.objects.is_empty()
                && self.is_void(&overlap, DISCRIMINATOR_DEPTH)?
            {
                continue;
            }
            let mut failing = Values::clone(&*self.test(&list[other], false)?);
            if !variant.narrowed && overlap.objects.is_empty() {
                failing.objects = vec![Object::default()];
            } else if values.objects.iter().all(Object::is_closed) {
                // An object must not gain another variant's key only to fail that variant.
                let listed: HashSet<&str> = values.objects.iter().flat_map(Object::listed_keys).collect();
                self.regexes.spend(listed.len() * values.objects.len())?;
                failing.objects.retain(|object| object.required.iter().all(|key| listed.contains(key)));
            }
            values = self.intersection(&values, &failing)?;
            self.drop_void_objects(&mut values)?;
        }
        Ok(values)
    }

    fn drop_void_objects(&mut self, values: &mut Values<'a>) -> Result<()> {
        for object in std::mem::take(&mut values.objects) {
            if !self.is_void_object(&object, DISCRIMINATOR_DEPTH)? {
                values.objects.push(object);
            }
        }
        Ok(())
    }

    /// Whether a look `depth` levels into arrays and objects proves that there is no value.
    fn is_void(&mut self, values: &Values<'a>, depth: usize) -> Result<bool> {
        if values.words.contains(&true) {
            return Ok(false);
        }
        for array in values.arrays.iter().filter(|array| array.count.is_possible()) {
            let needed = array.count.min.min(array.prefix.len() as u64 + 1) as usize;
            let mut is_void = false;
            for index in 0..needed {
                is_void = is_void || self.is_void_node(array.item(index), depth)?;
            }
            if !is_void {
                return Ok(false);
            }
        }
        for object in &values.objects {
            if !self.is_void_object(object, depth)? {
                return Ok(false);
            }
        }
        Ok(self.regexes.is_empty(values.numbers)? && self.regexes.is_empty(values.strings)?)
    }

    fn is_void_object(&mut self, object: &Object<'a>, depth: usize) -> Result<bool> {
        for key in &object.required {
            let member = self.listed_member(object, key)?;
            if self.is_void_node(&member, depth)? {
                return Ok(true);
            }
        }
        Ok(!object.count.is_possible())
    }

    fn is_void_node(&mut self, node: &[Term<'a>], depth: usize) -> Result<bool> {
        // One term alone says nothing about an overlap, unless it allows nothing at all.
        if depth == 0 || node.len() < 2 {
            return Ok(node.iter().any(|term| term.0 == Test::Matches && *term.1 == false));
        }
        match self.node(node) {
            Ok(values) => Ok(!values.narrowed && self.is_void(&values, depth - 1)?),
            Err(Problem::Cycle | Problem::Keyword(_)) => Ok(false),
            Err(problem) => Err(problem),
        }
    }
}

pub(super) fn key_patterns<'a>(object: &Object<'a>) -> Vec<&'a str> {
    let maps = object.schemas.iter().filter_map(|schema| schema.1["patternProperties"].as_object());
    maps.fold(Vec::new(), |all, map| joined(&all, &map.keys().map(String::as_str).collect::<Vec<_>>()))
}

fn with_unevaluated<'a>(mut values: Values<'a>, schema: &'a Value) -> Values<'a> {
    // `additionalProperties` leaves no key unevaluated.
    for object in values.objects.iter_mut().filter(|object| object.others.is_empty()) {
        object.others.push((object.schemas.clone(), Term(Test::Matches, schema)));
    }
    values
}

fn check_alternatives(count: usize) -> Result<()> {
    let reason = "a value would have more than 1,000 kinds of arrays and objects";
    if count > MAX_ALTERNATIVES { Err(Problem::Keyword(reason)) } else { Ok(()) }
}

pub(super) fn refusal(keyword: &str, value: &Value, reason: &str) -> Error {
    Error::Grammar(format!(
        "{keyword:?}: {} cannot be enforced, because {reason}; change or remove it",
        excerpt(value)
    ))
}

pub(super) fn excerpt(value: &Value) -> String {
    let text = value.to_string();
    text.char_indices().nth(200).map_or(text.clone(), |(end, _)| format!("{}...", &text[..end]))
}
