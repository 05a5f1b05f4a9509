//! The names of topics or groups on which an account has a right.

/// A set of names, each given whole or as a prefix followed by `*`. A match takes two binary searches, however many
/// patterns there are.
#[derive(Debug, Default)]
pub struct Patterns {
    /// Both lists are sorted. No prefix begins with another, so only the last prefix that sorts at or before a name can
    /// match that name.
    names: Vec<Box<str>>,
    prefixes: Vec<Box<str>>,
}

impl Patterns {
    pub fn is_legal(pattern: &str) -> bool {
        let stem = pattern.strip_suffix('*').unwrap_or(pattern);
        (1..=256).contains(&pattern.len())
            && stem.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"%|_-".contains(&byte))
    }

    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a str>) -> Patterns {
        let Patterns { mut names, mut prefixes } = Patterns::default();
        for pattern in patterns {
            match pattern.strip_suffix('*') {
                Some(prefix) => prefixes.push(prefix.into()),
                None => names.push(pattern.into()),
            }
        }
        names.sort();
        prefixes.sort();
        prefixes.dedup_by(|later, kept| later.starts_with(&**kept));
        Patterns { names, prefixes }
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.prefixes.is_empty()
    }

    pub fn matches(&self, name: &str) -> bool {
        let up_to = &self.prefixes[..self.prefixes.partition_point(|prefix| **prefix <= *name)];
        up_to.last().is_some_and(|prefix| name.starts_with(&**prefix))
            || self.names.binary_search_by(|other| (**other).cmp(name)).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_match_is_what_trying_every_pattern_finds() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut word = |ends: &[&str]| {
            let stem: String = (0..rng.usize(..4)).map(|_| rng.char('a'..='c')).collect();
            stem + ends[rng.usize(..ends.len())]
        };
        for count in (0..6).cycle().take(5000) {
            let list: Vec<_> = (0..count).map(|_| word(&["a", "b*", "*"])).collect();
            let name = word(&["", "a"]);
            let expected =
                list.iter().any(|it| it.strip_suffix('*').map_or(*it == name, |stem| name.starts_with(stem)));
            assert_eq!(
                Patterns::new(list.iter().map(|it| &**it)).matches(&name),
                expected,
                "{list:?} {name}"
            );
        }
    }
}
