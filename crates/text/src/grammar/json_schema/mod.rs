//! A JSON schema as a graph of forms, which says what a value may be but not how it is written.
//!
//! Every value that a form allows matches the schema, and every branch of a form has a value.

mod expand;
mod formats;
mod keywords;
mod numbers;
mod pattern;
mod values;

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use expand::{Expander, excerpt, key_patterns, refusal};
pub(super) use numbers::{INTEGER, NUMBER};
pub(super) use values::{ANY, Count, WORDS, canonical};
use values::{Array, NOTHING, Node, Object, Term, Test, joined};

use super::regexes::{Regex, Regexes, check_source};
use crate::{Error, Result};

/// The parser's work for one key is quadratic in the number of keys that could come.
const MAX_PROPERTIES: usize = 1000;
/// A parametric rule has a bit for each, and a count.
const MAX_UNIQUE_ITEMS: usize = 56;

/// An index into the forms. The schema's own is 0.
pub(super) type FormId = usize;

pub(super) struct Form {
    /// Whether the schema says nothing at all about the value.
    pub is_free: bool,
    /// Which of [`WORDS`].
    pub words: [bool; 3],
    pub numbers: Regex,
    pub strings: Regex,
    pub arrays: Vec<ArrayForm>,
    pub objects: Vec<ObjectForm>,
}

pub(super) struct ArrayForm {
    pub prefix: Vec<FormId>,
    /// None if the array ends with its prefix.
    pub items: Option<FormId>,
    /// If present, the items are these constants, each at most once.
    pub unique: Option<Vec<FormId>>,
    /// The items are scalars that must differ, which is [checked beside the grammar](super::sets).
    pub is_set: bool,
    pub count: Count,
}

pub(super) struct ObjectForm {
    pub listed: Vec<Property>,
    /// Disjoint sets of keys, each with the form of their values.
    pub unlisted: Vec<(Regex, FormId)>,
    pub count: Count,
}

pub(super) struct Property {
    pub key: String,
    pub form: FormId,
    pub required: bool,
}

/// If `lenient`, keywords that cannot be enforced are ignored, and otherwise they are errors.
pub(super) fn forms(schema: &Value, lenient: bool, regexes: &mut Regexes) -> Result<Vec<Form>> {
    check_source(schema.to_string().len())?;
    let mut graph =
        Graph { expander: Expander::new(schema, lenient, regexes), ids: HashMap::new(), nodes: Vec::new() };
    graph.id(&[Term(Test::Matches, schema)]);
    let mut forms = Vec::new();
    while let Some(node) = graph.nodes.get(forms.len()).cloned() {
        forms.push(graph.form(&node)?);
    }
    let nodes = graph.nodes;
    let has_value = inhabited(&mut forms, regexes)?;
    if !has_value[0] {
        let culprit = nodes[first_contradiction(&forms, &has_value)].iter().map(|term| match term.0 {
            Test::Fails => format!("not {}", excerpt(term.1)),
            _ => excerpt(term.1),
        });
        let culprit: Vec<String> = culprit.take(3).collect();
        return Err(Error::Grammar(format!("no value can be made to match {}", culprit.join(" and "))));
    }
    for form in &mut forms {
        form.arrays.retain(|array| array.has_value(&has_value));
        form.arrays.iter_mut().for_each(|array| array.prune(&has_value));
        form.objects.retain(|object| object.has_value(&has_value));
        for object in &mut form.objects {
            object.listed.retain(|property| has_value[property.form]);
            object.unlisted.retain(|(_, form)| has_value[*form]);
        }
    }
    Ok(forms)
}

struct Graph<'a, 'r> {
    expander: Expander<'a, 'r>,
    ids: HashMap<Node<'a>, FormId>,
    nodes: Vec<Node<'a>>,
}

impl<'a> Graph<'a, '_> {
    fn id(&mut self, node: &[Term<'a>]) -> FormId {
        *self.ids.entry(self.expander.simplified(node)).or_insert_with_key(|node| {
            self.nodes.push(node.clone());
            self.nodes.len() - 1
        })
    }

    fn form(&mut self, node: &[Term<'a>]) -> Result<Form> {
        let values = self.expander.node(node)?;
        Ok(Form {
            is_free: node.is_empty(),
            words: values.words,
            numbers: values.numbers,
            strings: values.strings,
            arrays: values.arrays.iter().map(|array| self.array(array)).collect::<Result<_>>()?,
            objects: values.objects.iter().map(|object| self.object(object)).collect::<Result<_>>()?,
        })
    }

    fn array(&mut self, array: &Array<'a>) -> Result<ArrayForm> {
        let (mut unique, mut is_set) = (None, false);
        if array.unique && array.count.max.is_none_or(|max| max > 1) {
            match self.expander.node(&array.items)?.listed {
                Some(values) if values.len() <= MAX_UNIQUE_ITEMS && array.prefix.is_empty() => {
                    let constant = |value| self.id(&joined(&array.items, &[Term(Test::Equals, value)]));
                    unique = Some(values.values().copied().map(constant).collect());
                }
                _ if self.has_only_scalars(array)? => is_set = true,
                _ if self.expander.lenient => {}
                _ => {
                    let reason = format!(
                        "the items may be arrays or objects, and are no enum of at most {MAX_UNIQUE_ITEMS} values"
                    );
                    return Err(refusal("uniqueItems", &true.into(), &reason));
                }
            }
        }
        let prefix = array.prefix.iter().map(|item| self.id(item)).collect();
        Ok(ArrayForm { prefix, items: Some(self.id(&array.items)), unique, is_set, count: array.count })
    }

    fn has_only_scalars(&mut self, array: &Array<'a>) -> Result<bool> {
        for item in array.prefix.iter().chain([&array.items]) {
            if self.expander.node(item)?.alternatives() > 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn object(&mut self, object: &Object<'a>) -> Result<ObjectForm> {
        let names = self.expander.node(&object.names)?;
        let mut keys: Vec<&str> = object.listed_keys().collect();
        if !object.is_closed() {
            keys.extend(
                names.listed.iter().flat_map(|names| names.values()).filter_map(|name| name.as_str()),
            );
            keys.extend(object.members.iter().map(|(key, _)| *key));
        }
        let mut seen = HashSet::new();
        keys.retain(|key| seen.insert(*key));
        if keys.len() > MAX_PROPERTIES {
            let count = keys.len();
            return Err(Error::Grammar(format!(
                "an object has {count} \"properties\", and at most {MAX_PROPERTIES} can be enforced; split it"
            )));
        }

        let required: HashSet<&str> = object.required.iter().copied().collect();
        let mut listed = Vec::new();
        for key in &keys {
            let is_allowed = names.strings == ANY || self.expander.regexes.matches(names.strings, key)?;
            let node = if is_allowed { self.expander.listed_member(object, key)? } else { vec![NOTHING] };
            listed.push(Property {
                key: key.to_string(),
                form: self.id(&node),
                required: required.contains(key),
            });
        }
        keys.extend(object.members.iter().map(|(key, _)| *key));
        Ok(ObjectForm { listed, unlisted: self.unlisted(object, names.strings, &keys)?, count: object.count })
    }

    /// Splits the `names` other than `keys` by the patterns that they match.
    fn unlisted(&mut self, object: &Object<'a>, names: Regex, keys: &[&str]) -> Result<Vec<(Regex, FormId)>> {
        let patterns = key_patterns(object);
        let forbids = |term: &Term| term.0 == Test::Matches && *term.1 == false;
        let is_wanted = |matched: &[&str]| {
            !(matched.is_empty() && object.is_closed()
                || Expander::member(object, None, matched).iter().any(forbids))
        };
        if patterns.is_empty() && !is_wanted(&[]) {
            return Ok(Vec::new());
        }
        let regexes = &mut *self.expander.regexes;
        let (names, keys) =
            (if names == ANY { regexes.any_text } else { names }, regexes.literals(keys.iter().copied()));
        let mut sets = vec![(regexes.without(names, keys), Vec::new())];
        for source in patterns {
            let pattern = self.expander.key_pattern(source);
            let regexes = &mut *self.expander.regexes;
            let split = |(keys, matched): (Regex, Vec<_>)| {
                [
                    (regexes.and(keys, pattern), joined(&matched, &[source])),
                    (regexes.without(keys, pattern), matched),
                ]
            };
            sets = sets.into_iter().flat_map(split).collect();
            sets = self.without_empty(sets)?;
        }
        sets.retain(|(_, matched)| is_wanted(matched));
        let sets = self.without_empty(sets)?.into_iter();
        Ok(sets.map(|(keys, matched)| (keys, self.id(&Expander::member(object, None, &matched)))).collect())
    }

    fn without_empty<T>(&mut self, sets: Vec<(Regex, T)>) -> Result<Vec<(Regex, T)>> {
        let mut kept = Vec::new();
        for set in sets {
            self.expander.regexes.spend(8)?;
            if !self.expander.regexes.is_empty(set.0)? {
                kept.push(set);
            }
        }
        Ok(kept)
    }
}

/// Which forms have a finite value. Empty sets of scalars become [`Regex::NO_MATCH`].
fn inhabited(forms: &mut [Form], regexes: &mut Regexes) -> Result<Vec<bool>> {
    let mut has_value = Vec::new();
    for form in forms.iter_mut() {
        let mut has_scalar = form.words.contains(&true);
        for scalars in [&mut form.numbers, &mut form.strings] {
            if regexes.is_empty(*scalars)? {
                *scalars = Regex::NO_MATCH;
            }
            has_scalar |= *scalars != Regex::NO_MATCH;
        }
        has_value.push(has_scalar);
    }
    let mut changed = true;
    while std::mem::take(&mut changed) {
        regexes.spend(forms.len())?;
        // A form's parts mostly come after it.
        for (id, form) in forms.iter().enumerate().rev() {
            if !has_value[id]
                && (form.arrays.iter().any(|array| array.has_value(&has_value))
                    || form.objects.iter().any(|object| object.has_value(&has_value)))
            {
                (has_value[id], changed) = (true, true);
            }
        }
    }
    Ok(has_value)
}

/// Follows required properties without a value from the top, as far as they lead.
fn first_contradiction(forms: &[Form], has_value: &[bool]) -> FormId {
    let mut id = 0;
    loop {
        let mut properties = forms[id].objects.iter().flat_map(|object| &object.listed);
        match properties.find(|property| property.required && !has_value[property.form] && property.form > id)
        {
            Some(property) => id = property.form,
            None => return id,
        }
    }
}

impl ArrayForm {
    /// The counts for which every item has a value.
    fn possible_count(&self, has_value: &[bool]) -> Count {
        let most = match &self.unique {
            Some(constants) => Some(constants.iter().filter(|&&id| has_value[id]).count()),
            None => self.prefix.iter().chain(&self.items).position(|&id| !has_value[id]),
        };
        self.count.and(Count { min: 0, max: most.map(|most| most as u64) })
    }

    fn has_value(&self, has_value: &[bool]) -> bool {
        self.possible_count(has_value).is_possible()
    }

    fn prune(&mut self, has_value: &[bool]) {
        self.count = self.possible_count(has_value);
        if let Some(max) = self.count.max.filter(|&max| max <= self.prefix.len() as u64) {
            self.prefix.truncate(max as usize);
            self.items = None;
        }
        self.unique.iter_mut().for_each(|constants| constants.retain(|&id| has_value[id]));
    }
}

impl ObjectForm {
    fn has_value(&self, has_value: &[bool]) -> bool {
        let mut required = self.listed.iter().filter(|property| property.required);
        let listed = self.listed.iter().filter(|property| has_value[property.form]).count() as u64;
        let is_open = self.unlisted.iter().any(|(_, form)| has_value[*form]);
        let possible = Count { min: required.clone().count() as u64, max: (!is_open).then_some(listed) };
        self.count.and(possible).is_possible() && required.all(|property| has_value[property.form])
    }
}
