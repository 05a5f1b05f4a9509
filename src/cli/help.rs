//! The examples in `--help`, and completions for shells.

use std::fmt::Write;

use clap::Command;
use clap::builder::{StyledStr, Styles};
use clap_complete::Shell;

use super::print;

/// Formats the examples at the end of a command's help. Each example is a purpose and a line for a shell.
pub fn examples(examples: &[(&str, &str)]) -> StyledStr {
    let mut text = StyledStr::new();
    let header = *Styles::default().get_header();
    let listed: Vec<_> = examples.iter().map(|(purpose, line)| format!("  # {purpose}\n  {line}")).collect();
    write!(text, "{header}Examples:{header:#}\n{}", listed.join("\n\n")).expect("a string takes any text");
    text
}

pub fn print_completions(shell: Shell, mut command: Command) -> anyhow::Result<()> {
    // The generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "kerolox", &mut script);
    print::raw(&script)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::Cli;

    /// The words of each `kerolox` command in a line.
    fn commands(line: &str) -> Vec<Vec<String>> {
        let (mut words, mut quote) = (vec![String::new()], None);
        for it in line.trim().chars() {
            match (it, quote) {
                ('"' | '\'', None) => quote = Some(it),
                (_, Some(open)) if it == open => quote = None,
                (' ', None) => words.push(String::new()),
                _ => words.last_mut().unwrap().push(it),
            }
        }
        let parts = words.split(|word| ["|", ">", "<"].contains(&&**word));
        parts.filter(|part| part[0] == "kerolox").map(<[_]>::to_vec).collect()
    }

    fn check(command: &Command) {
        let (name, text) = (command.get_name(), command.get_after_help().map(ToString::to_string));
        let examples: Vec<_> = text.iter().flat_map(|text| text.lines()).flat_map(commands).collect();
        assert!(
            command.has_subcommands() || examples.iter().flatten().any(|word| word == name),
            "{name} has no example"
        );
        for example in examples {
            Cli::command()
                .try_get_matches_from(&example)
                .unwrap_or_else(|error| panic!("{example:?}: {error}"));
        }
        command.get_subcommands().for_each(check);
    }

    #[test]
    fn every_command_has_examples_and_they_parse() {
        check(&Cli::command());
    }
}
