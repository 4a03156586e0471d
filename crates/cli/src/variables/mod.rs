//! llama.cpp's environment variables. Each becomes a flag, is refused, or changes nothing that a user could see.
//!
//! To give a flag a variable, add a row to [`table`].

mod rule;
mod table;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use clap::{Arg, ArgMatches, Command};

use rule::{Rule, Typed, switch};
use table::{RULES, RUNS};

pub type Environment = BTreeMap<String, OsString>;

pub fn environment() -> Environment {
    std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value))).collect()
}

/// A flag that a variable stands for.
#[derive(Clone)]
pub struct Preset {
    pub variable: String,
    pub flag: &'static str,
    /// Such as `--top-k=3`.
    pub argument: OsString,
}

/// The variable to name in the help of a command's flag.
pub fn of_flag(command: &str, flag: &Arg) -> Option<&'static str> {
    let sets_it = |rule: &&Rule| rule.flag.is_some() && rule.flag == flag.get_long();
    RULES.iter().filter(sets_it).find(|rule| rule.commands.contains(&command))?.names().next()
}

/// The flags that `environment` adds to those typed, or a message for each variable that cannot be obeyed.
pub fn presets(
    command: &Command,
    matches: &ArgMatches,
    environment: &Environment,
) -> Result<Vec<Preset>, Vec<String>> {
    let (typed, mut presets, mut refusals) = (Typed { command, matches }, Vec::new(), Vec::new());
    for rule in RULES.iter().filter(|rule| rule.commands.contains(&command.get_name())) {
        let Some((variable, value)) = rule.names().find_map(|name| read(environment, name)) else { continue };
        match apply(rule, &typed, variable, value) {
            Ok(preset) => presets.extend(preset),
            Err(refusal) => refusals.push(refusal),
        }
    }
    // A later llama.cpp may read it, and then it could mean anything.
    if RUNS.contains(&command.get_name()) {
        let unknown = environment.iter().filter(|(name, value)| is_unknown(name) && !value.is_empty());
        refusals.extend(unknown.map(|(name, _)| {
            format!(
                "{} is not a variable that dacapo knows; correct its name, or unset it",
                name.escape_debug()
            )
        }));
    }
    if refusals.is_empty() { Ok(presets) } else { Err(refusals) }
}

/// The name under which a variable is set, and its value. `LLAMA_ARG_NO_X=1` is `LLAMA_ARG_X=off`.
fn read<'a>(environment: &'a Environment, name: &str) -> Option<(&'a str, &'a OsStr)> {
    let negation = negation(name).and_then(|name| environment.get_key_value(&name));
    if let Some((name, _)) = negation.filter(|(_, value)| value.to_str().and_then(switch) != Some("off")) {
        return Some((name, OsStr::new("off")));
    }
    let (name, value) = environment.get_key_value(name)?;
    // An empty variable is unset. An empty key goes on to be refused, as it would leave the server open.
    (!value.is_empty() || name.ends_with("API_KEY")).then_some((name, value))
}

fn negation(name: &str) -> Option<String> {
    // LLAMA_ARG_NO_HOST has a row of its own, and nothing to do with LLAMA_ARG_HOST.
    Some(format!("LLAMA_ARG_NO_{}", name.strip_prefix("LLAMA_ARG_")?)).filter(|name| !is_listed(name))
}

fn is_listed(name: &str) -> bool {
    RULES.iter().flat_map(Rule::names).any(|listed| listed == name)
}

fn is_unknown(name: &str) -> bool {
    name.starts_with("LLAMA_ARG_") && !is_listed(name) && !is_listed(&name.replacen("_NO_", "_", 1))
}

fn apply(rule: &Rule, typed: &Typed, variable: &str, value: &OsStr) -> Result<Option<Preset>, String> {
    let text = value.to_string_lossy();
    if rule.is_neutral(&text) || (rule.is_overridden)(typed, &text) {
        return Ok(None);
    }
    let Some((long, flag)) = rule.flag.and_then(|long| Some((long, typed.flag(long)?))) else {
        return rule.remedy.map_or(Ok(None), |remedy| {
            Err(format!(
                "{variable} is set, and dacapo cannot obey it: {remedy}; unset the variable to go on"
            ))
        });
    };
    if typed.decides(flag) {
        return Ok(None);
    }
    let value = if rule.value.is_some() || !flag.get_action().takes_values() {
        match switch(&text) {
            Some("on") => rule.value.map(OsStr::new),
            Some("off") => return Ok(None),
            _ => return Err(format!("{variable} is {text:?}, but it is a switch; set it to 1 or 0")),
        }
    } else {
        let takes_switch = flag.get_possible_values().iter().any(|value| value.matches("on", false));
        Some(switch(&text).filter(|_| takes_switch).map_or(value, OsStr::new))
    };
    let mut argument = OsString::from(format!("--{long}"));
    argument.extend(value.into_iter().flat_map(|value| [OsStr::new("="), value]));
    Ok(Some(Preset { variable: variable.into(), flag: long, argument }))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn each_variable_has_one_row_and_each_row_names_real_commands() {
        let mut names: Vec<_> = RULES.iter().flat_map(Rule::names).collect();
        names.sort_unstable();
        assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);

        let program = crate::commands::Command::command();
        for rule in RULES {
            let commands = rule.commands.iter().map(|name| program.find_subcommand(name).unwrap());
            let flags: Vec<_> = commands.flat_map(Command::get_arguments).filter_map(Arg::get_long).collect();
            assert!(
                rule.remedy.is_some() || rule.flag.is_none_or(|flag| flags.contains(&flag)),
                "{}",
                rule.names
            );
        }
    }
}
