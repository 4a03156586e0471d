//! Rules for tool calls in a template's own syntax.

use super::json_schema::forms;
use super::members::Options;
use super::notation::Notation;
use super::regexes::Regex;
use super::rules::{Rules, Symbol};
use super::tags::TaggedArguments;
use crate::reply::Calls;
use crate::reply::syntax::{Arguments, CallSyntax, LIST, NAME};
use crate::reply::tools::Tool;
use crate::{Error, Result};

/// The parser follows the headers of all tools at once.
const MAX_TOOLS: usize = 2000;

/// A rule for the calls of one reply. With `lenient`, only strict tools must be enforceable in full, and
/// another whose schema does not compile takes any arguments.
pub(super) fn calls_rule(rules: &mut Rules, calls: &Calls, lenient: bool) -> Result<Symbol> {
    if calls.tools.len() > MAX_TOOLS {
        return Err(Error::Grammar(format!("there are more than {MAX_TOOLS} tools; offer fewer")));
    }
    let syntax = calls.syntax;
    let any_arguments = arguments(rules, syntax, &Tool::taking_anything(), true)?;
    // Strict tools come first, so that the others cannot use up their budget.
    let mut tools = Vec::from_iter(&calls.tools);
    tools.sort_by_key(|tool| !tool.strict);
    let gap = if syntax.has_gaps { rules.regexes.gap } else { Regex::EMPTY_STRING };
    let mut alternatives = Vec::new();
    for tool in tools {
        let lenient = lenient && !tool.strict;
        let arguments = match arguments(rules, syntax, tool, lenient) {
            Err(_) if lenient => any_arguments,
            compiled => {
                compiled.map_err(|error| Error::Grammar(format!("the tool {}: {error}", tool.name)))?
            }
        };
        alternatives.push(vec![header(rules, syntax, gap, &tool.name), arguments]);
    }
    let call = [rules.choice(alternatives), close(rules, syntax, gap)];
    let call = rules.sequence(call);

    let regexes = &mut rules.regexes;
    let [first, later, end] = if syntax.in_list {
        let [start, separator, end] = LIST;
        [&[syntax.open, start, ""][..], &["", separator, ""], &["", end]]
            .map(|parts| regexes.joined(parts, gap))
    } else {
        let open =
            if syntax.open.is_empty() { Regex::EMPTY_STRING } else { regexes.joined([syntax.open, ""], gap) };
        let line_breaks = regexes.fixed(r"\n{0,2}");
        [open, regexes.concat([line_breaks, open]), Regex::EMPTY_STRING]
    };
    let [first, later, end] = [first, later, end].map(|regex| rules.lexeme(regex));
    let later = rules.sequence([later, call]);
    let later = rules.repeat(later, 0, (!calls.parallel).then_some(0));
    Ok(rules.sequence([first, call, later, end]))
}

fn arguments(rules: &mut Rules, syntax: &CallSyntax, tool: &Tool, lenient: bool) -> Result<Symbol> {
    rules.transaction(|rules| {
        let forms = forms(&tool.parameters, lenient, &mut rules.regexes)?;
        let options = Options { keeps_order: false, lenient };
        match &syntax.arguments {
            Arguments::Json => Notation::new(rules, &forms, None, options).root(),
            Arguments::Quoted(quote) => Notation::new(rules, &forms, Some(quote), options).root(),
            Arguments::Tagged(tags) => TaggedArguments::new(
                Notation::new(rules, &forms, None, options),
                syntax,
                tags,
                tool.argument_types(),
            )
            .root(),
        }
    })
}

fn header(rules: &mut Rules, syntax: &CallSyntax, gap: Regex, name: &str) -> Symbol {
    let regexes = &mut rules.regexes;
    let spelled = |parts: &&[&str]| regexes.joined(parts.iter().map(|part| part.replace(NAME, name)), gap);
    let headers: Vec<Regex> = syntax.headers.iter().map(spelled).collect();
    // Tags bring their own gap, which a gap here would double.
    let gap = if matches!(syntax.arguments, Arguments::Tagged(_)) { Regex::EMPTY_STRING } else { gap };
    let header = regexes.or(headers);
    let header = regexes.concat([header, gap]);
    rules.lexeme(header)
}

fn close(rules: &mut Rules, syntax: &CallSyntax, gap: Regex) -> Symbol {
    // Tagged arguments end with the close's first tag.
    let written = usize::from(matches!(syntax.arguments, Arguments::Tagged(_)));
    let spelled = |parts: &&[&str]| rules.regexes.joined([""].iter().chain(&parts[written..]), gap);
    let closes: Vec<Regex> = syntax.closes.iter().map(spelled).collect();
    let close = rules.regexes.or(closes);
    rules.lexeme(close)
}
