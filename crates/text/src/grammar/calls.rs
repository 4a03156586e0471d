//! Rules for tool calls in a template's own syntax.

use super::arguments::ArgumentRules;
use super::lark::{Lark, gap, spaced};
use super::schema::json_rule;
use crate::reply::Calls;
use crate::reply::syntax::{Arguments, NAME};
use crate::{Error, Result};

/// A rule for the calls of one reply. With `lenient`, only strict tools must be enforceable in full.
pub(super) fn calls_rule(lark: &mut Lark, calls: &Calls, lenient: bool) -> Result<String> {
    let syntax = calls.syntax;
    let gap = gap();
    let close = lark.terminal(&format!("{gap} {}", spaced(syntax.close)));
    let (mut first, mut later) = (Vec::new(), Vec::new());
    for tool in &calls.tools {
        let lenient = lenient && !tool.strict;
        let arguments = match &syntax.arguments {
            Arguments::Json => json_rule(&tool.parameters, lenient).map(|body| lark.rule(&body)),
            other => ArgumentRules::new(lark, tool, other, lenient).arguments(),
        };
        let arguments =
            arguments.map_err(|error| Error::Grammar(format!("the tool {}: {error}", tool.name)))?;
        for header in syntax.headers {
            let parts = header.iter().map(|part| part.replace(NAME, &tool.name));
            let mut header =
                spaced([syntax.open.to_owned()].into_iter().filter(|open| !open.is_empty()).chain(parts));
            // Tags bring their own gap, which a greedy gap here would double.
            if !matches!(syntax.arguments, Arguments::Tagged(_)) {
                header = format!("{header} {gap}");
            }
            first.push(format!("{} {arguments} {close}", lark.terminal(&header)));
            later.push(format!("{} {arguments} {close}", lark.terminal(&format!("/\\n{{0,2}}/ {header}"))));
        }
    }
    let first = lark.rule(&first.join(" | "));
    Ok(if calls.parallel { format!("{first} {}*", lark.rule(&later.join(" | "))) } else { first })
}
