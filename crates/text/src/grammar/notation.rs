//! Rules for a schema's values, written as JSON or as JSON with bare keys and raw strings.

use std::collections::HashMap;

use serde_json::Value;

use super::json_schema::{ANY, ArrayForm, Form, FormId, NUMBER, ObjectForm, WORDS};
use super::members::{Member, Options, Presence, members};
use super::regexes::Regex;
use super::rules::{Rules, Symbol};
use crate::Result;
use crate::reply::syntax::DELIMITERS;
use crate::schema::Types;

/// What llama.cpp allows between JSON tokens. Without a bound a model can emit whitespace for ever.
const WHITESPACE: &str = r"( |\n{1,2}[ \t]{0,20})?";
/// With any escape but half of a surrogate pair.
const JSON_STRING: &str = concat!(
    r#""([^"\\\x00-\x1F]|\\(["\\/bfnrt]|u([0-9a-cA-CefEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}"#,
    r#"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})))*""#,
);
const BARE_KEY: &str = r"[^\s:,<{}\[\]]+( +[^\s:,<{}\[\]]+)*";

pub(super) struct Notation<'a> {
    pub rules: &'a mut Rules,
    pub forms: &'a [Form],
    pub options: Options,
    /// The quote of raw strings, or none for JSON.
    quote: Option<&'static str>,
    space: Regex,
    /// The rule for a form's arrays or its objects. They are defined later, as they may be recursive.
    containers: HashMap<(FormId, Types), Symbol>,
    undefined: Vec<(FormId, Types)>,
}

impl<'a> Notation<'a> {
    pub fn new(
        rules: &'a mut Rules,
        forms: &'a [Form],
        quote: Option<&'static str>,
        options: Options,
    ) -> Self {
        let space = rules.regexes.fixed(if quote.is_some() { " ?" } else { WHITESPACE });
        Self { rules, forms, options, quote, space, containers: HashMap::new(), undefined: Vec::new() }
    }

    /// The rule for the schema's own form.
    pub fn root(mut self) -> Result<Symbol> {
        let root = self.value(0, Regex::EMPTY_STRING);
        self.finish().map(|()| root)
    }

    /// Defines the arrays and objects that rules refer to.
    pub fn finish(mut self) -> Result<()> {
        while let Some((id, kind)) = self.undefined.pop() {
            let (form, mut alternatives) = (&self.forms[id], Vec::new());
            if kind == Types::ARRAY {
                for array in &form.arrays {
                    alternatives.push(self.array(array)?);
                    alternatives.extend(array.is_set.then(|| vec![self.rules.set_mark()]));
                }
            } else {
                for object in &form.objects {
                    alternatives.push(self.object(object)?);
                }
            }
            self.rules.define(self.containers[&(id, kind)], alternatives);
        }
        Ok(())
    }

    /// The rules for those of a form's arrays and objects that are among `types`.
    pub fn containers(&mut self, id: FormId, types: Types) -> Vec<Symbol> {
        let form = &self.forms[id];
        let kinds = [(Types::ARRAY, form.arrays.len()), (Types::OBJECT, form.objects.len())];
        let declared = |(kind, _)| {
            *self.containers.entry((id, kind)).or_insert_with(|| {
                self.undefined.push((id, kind));
                self.rules.declare()
            })
        };
        kinds.into_iter().filter(|&(kind, count)| count > 0 && types.has(kind)).map(declared).collect()
    }

    pub fn numbers(&mut self, form: &Form) -> Regex {
        if form.numbers == ANY { self.rules.regexes.fixed(NUMBER) } else { form.numbers }
    }

    pub fn strings(&self, form: &Form) -> Regex {
        if form.strings == ANY { self.rules.regexes.any_text } else { form.strings }
    }

    /// A value and the delimiter after it. A raw string is one lexeme with its delimiter, since only that
    /// tells its closing quote from one that it holds.
    fn value(&mut self, id: FormId, delimiter: Regex) -> Symbol {
        let form = &self.forms[id];
        let (numbers, strings) = (self.numbers(form), self.strings(form));
        let regexes = &mut self.rules.regexes;
        let words =
            regexes.literals(WORDS.into_iter().zip(form.words).filter(|word| word.1).map(|word| word.0));
        let (json_strings, raw_strings) = match self.quote {
            _ if strings == Regex::NO_MATCH => (strings, strings),
            None if form.strings == ANY => (regexes.fixed(JSON_STRING), Regex::NO_MATCH),
            None => (regexes.json_quoted(strings), Regex::NO_MATCH),
            Some(quote) => {
                let (quote, delimiters) = (regexes.literal(quote), regexes.literals(DELIMITERS));
                let end = regexes.concat([quote, regexes.gap, delimiters]);
                let strings = regexes.not_containing(strings, end);
                (Regex::NO_MATCH, regexes.concat([quote, strings, quote, delimiter]))
            }
        };
        let bare = regexes.or([words, numbers]);
        let mut values = self.containers(id, Types::ALL);
        for scalars in [bare, json_strings].into_iter().filter(|&scalars| scalars != Regex::NO_MATCH) {
            values.push(self.rules.lexeme(scalars));
        }
        let raw = (raw_strings != Regex::NO_MATCH).then(|| vec![self.rules.lexeme(raw_strings)]);
        let delimiter = self.rules.lexeme(delimiter);
        self.rules.choice(values.into_iter().map(|value| vec![value, delimiter]).chain(raw))
    }

    /// The opening bracket, the comma and the closing bracket, each with its whitespace.
    fn punctuation(&mut self, open: &str, close: &str) -> (Symbol, Regex, Regex) {
        let (regexes, space) = (&mut self.rules.regexes, self.space);
        let [open, comma, close] = [open, ",", close].map(|text| regexes.literal(text));
        let (comma, close) = (regexes.concat([space, comma, space]), regexes.concat([space, close]));
        let open = regexes.concat([open, space]);
        (self.rules.lexeme(open), comma, close)
    }

    fn array(&mut self, array: &ArrayForm) -> Result<Vec<Symbol>> {
        let (open, comma, close) = self.punctuation("[", "]");
        let (empty, count) = (self.rules.lexeme(close), array.count);
        if let Some(constants) = &array.unique {
            let key = self.rules.sequence([]);
            let member = |&id: &FormId| self.member(key, id, [comma, close], Presence::Optional);
            let constants = constants.iter().map(member).collect();
            return Ok(vec![open, members(self.rules, constants, count, empty, self.options)?]);
        }

        // From the end: the items after the prefix, and then each of the prefix with all that follow it.
        let mut rest = array.items.map(|id| {
            let (before_more, last) = (self.value(id, comma), self.value(id, close));
            let others = array.prefix.len() as u64 + 1;
            let earlier = self.rules.repeat(
                before_more,
                count.min.saturating_sub(others),
                count.max.map(|max| max - others),
            );
            self.rules.sequence([earlier, last])
        });
        for (index, &id) in array.prefix.iter().enumerate().rev() {
            self.rules.check_size()?;
            let last = (index as u64 + 1 >= count.min).then(|| vec![self.value(id, close)]);
            let more = rest.map(|rest| vec![self.value(id, comma), rest]);
            rest = Some(self.rules.choice(last.into_iter().chain(more)));
        }
        self.rules.check_size()?;
        let bodies = rest.into_iter().chain((count.min == 0).then_some(empty));
        Ok(vec![open, self.rules.choice(bodies.map(|body| vec![body]))])
    }

    fn object(&mut self, object: &ObjectForm) -> Result<Vec<Symbol>> {
        let (open, comma, close) = self.punctuation("{", "}");
        let mut keys = Vec::new();
        for property in &object.listed {
            let (regexes, key) = (&mut self.rules.regexes, &property.key);
            let bare = regexes.fixed(BARE_KEY);
            let spelling = match self.quote {
                None => Value::from(key.as_str()).to_string(),
                Some(_) if regexes.matches(bare, key)? => key.clone(),
                Some(quote) => format!("{quote}{key}{quote}"),
            };
            let presence = if property.required { Presence::Required } else { Presence::Optional };
            keys.push((regexes.literal(&spelling), property.form, presence));
        }
        for &(unlisted, form) in &object.unlisted {
            let regexes = &mut self.rules.regexes;
            let bare = regexes.fixed(BARE_KEY);
            let spelling = if self.quote.is_some() {
                regexes.and(unlisted, bare)
            } else {
                regexes.json_quoted(unlisted)
            };
            keys.push((spelling, form, Presence::Repeated));
        }

        let mut all = Vec::new();
        for (key, form, presence) in keys {
            self.rules.check_size()?;
            let colon = self.rules.regexes.literal(":");
            let key = self.rules.regexes.concat([key, self.space, colon, self.space]);
            let key = self.rules.lexeme(key);
            all.push(self.member(key, form, [comma, close], presence));
        }
        let empty = self.rules.lexeme(close);
        Ok(vec![open, members(self.rules, all, object.count, empty, self.options)?])
    }

    fn member(
        &mut self,
        key: Symbol,
        form: FormId,
        [comma, close]: [Regex; 2],
        presence: Presence,
    ) -> Member {
        Member { key, before_more: self.value(form, comma), last: self.value(form, close), presence }
    }
}
