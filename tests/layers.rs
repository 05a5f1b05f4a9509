//! Checks that the imports in `src/` run one way, and that `unsafe` stays in one place.
//!
//! An import is a `use` line or a path in the code; a link in a comment is not. Importing a re-exported item also
//! imports the file that defines the item, so a `mod.rs` cannot hide a cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fs;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};
use syn::UseTree;
use syn::visit::{self, Visit};

const RULES: Rules = Rules {
    orders: &[
        (
            "",
            "internals > cli > bench migrate > server > plot words > remoting grpc > engine > tier > cluster > client > security > metrics > state \
             > flush > log > wire > message > model > net > runtime > mutation",
        ),
        (
            "engine",
            "mod > shard > frontend inquiries > dispatcher applier expiry > scheduler > coordinator > waiting_reads > consume > read \
             > tracker append > submission > shared > mailbox > api > session > settings",
        ),
        (
            "remoting",
            "mod > frontend framing name_server > input > requests output > connections access > dialect > audit",
        ),
        (
            "migrate",
            "mod > check cut_over status > follow > compare late > copier > accounts old_nodes transactions > estate > inventory new_broker \
             > old_broker queue_reader > plain_acl > saved_file server",
        ),
        (
            "grpc",
            "mod > gateway > connection > service streams > calls > call > client > profile site > brokers bridge channel intake \
             > budget messages handles signature codec > refusal > proto",
        ),
        ("tier", "mod > offloader restore > backup lease sweep upload > context repack > backup_file bucket"),
        (
            "log",
            "mod > repair > recovery > archive > read write > ages > shared > damage tier > index > format > settings > error > position",
        ),
    ],
    wire_users: &["internals", "cli", "bench", "migrate", "remoting", "client", "wire"],
    unsafe_directory: "src/runtime/",
};

#[test]
fn imports_follow_the_order_of_the_layers() {
    assert_none(Source::read().upward_imports(&RULES));
}

#[test]
fn only_front_ends_and_clients_know_the_protocol() {
    assert_none(Source::read().wire_imports(&RULES));
}

#[test]
fn no_files_import_each_other() {
    assert_none(Source::read().cycles());
}

#[test]
fn unsafe_code_stays_in_the_runtime() {
    assert_none(Source::read().stray_unsafe(&RULES));
}

#[track_caller]
fn assert_none(violations: Vec<String>) {
    assert!(violations.is_empty(), "\n{}\n", violations.join("\n"));
}

/// What the source must obey, besides having no import cycle.
struct Rules {
    /// A module (`""` is the crate) and its children in ranks, highest first, divided by `>`. A child may not import
    /// from a higher rank. `mod` stands for the module's own file, which is open to all children if it is not listed.
    orders: &'static [(&'static str, &'static str)],
    /// The top-level modules that may import `wire`.
    wire_users: &'static [&'static str],
    unsafe_directory: &'static str,
}

/// The segments of a path. A module's path starts below the crate: `["engine", "shard"]`.
type Segments = Vec<String>;

/// The parsed files of a crate.
#[derive(Default)]
struct Source {
    modules: BTreeMap<Segments, Module>,
    unsafe_files: Vec<String>,
}

/// The names that one module binds and the paths that it mentions, as written.
#[derive(Default)]
struct Module {
    file: String,
    /// The module that the file stands for. It differs from this module for an inline `mod tests { .. }`.
    file_module: Segments,
    defined: BTreeSet<String>,
    used: BTreeMap<String, Segments>,
    globs: Vec<Segments>,
    mentioned: BTreeSet<Segments>,
}

/// One file's use of another.
struct Import<'a> {
    from: &'a Module,
    to: &'a Module,
    path: &'a Segments,
}

impl Source {
    fn read() -> Self {
        let mut source = Self::default();
        source.add_directory(Path::new("src"));
        source
    }

    fn add_directory(&mut self, directory: &Path) {
        for entry in fs::read_dir(directory).unwrap() {
            let path = entry.unwrap().path();
            if path.is_dir() {
                self.add_directory(&path);
            } else if path.extension().is_some_and(|extension| extension == "rs") && path != *"src/main.rs" {
                self.add_file(path.to_str().unwrap(), &fs::read_to_string(&path).unwrap());
            }
        }
    }

    fn add_file(&mut self, file: &str, text: &str) {
        let parts = file.trim_end_matches(".rs").split('/').skip(1);
        let file_module: Segments =
            parts.filter(|part| !["mod", "lib"].contains(part)).map(Into::into).collect();
        let syntax = syn::parse_file(text).unwrap_or_else(|error| panic!("{file}: {error}"));
        let mut collector = Collector { source: self, file, current: file_module.clone(), file_module };
        collector.define(&syntax.items);
        collector.visit_file(&syntax);
        if has_unsafe(text.parse().unwrap()) {
            self.unsafe_files.push(file.into());
        }
    }

    fn upward_imports(&self, rules: &Rules) -> Vec<String> {
        let mut violations = BTreeSet::new();
        for &(parent, order) in rules.orders {
            let rank = |child: &str| {
                order.split('>').position(|rank| rank.split_whitespace().any(|name| name == child))
            };
            for module in self.modules.values() {
                if let Some((child, above)) = module.file_module.split_last()
                    && above.join("::") == parent
                    && rank(child).is_none()
                {
                    violations.insert(format!("{} has no place in `{order}`", module.file));
                }
            }
            for import in self.imports() {
                let (common, from, to) = import.fork();
                if common.join("::") == parent
                    && let (Some(from_rank), Some(to_rank)) = (rank(from), rank(to))
                    && to_rank < from_rank
                {
                    violations.insert(format!("{import}, but {to} is above {from}"));
                }
            }
        }
        violations.into_iter().collect()
    }

    fn wire_imports(&self, rules: &Rules) -> Vec<String> {
        let is_banned = |import: &Import| {
            let (common, from, to) = import.fork();
            common.is_empty() && to == "wire" && !rules.wire_users.contains(&from)
        };
        self.imports().into_iter().filter(is_banned).map(|import| import.to_string()).collect()
    }

    /// Finds cycles among the children of each module, where a directory is one child. A module and its own children
    /// may use each other.
    fn cycles(&self) -> Vec<String> {
        let imports = self.imports();
        let mut graphs: BTreeMap<&[String], Graph> = BTreeMap::new();
        for import in &imports {
            let (common, from, to) = import.fork();
            if from != "mod" && to != "mod" {
                graphs.entry(common).or_default().entry((from, to)).or_insert(import);
            }
        }
        let mut cycles = BTreeSet::new();
        for graph in graphs.values() {
            for &edge in graph.keys() {
                if let Some(cycle) = shortest_cycle(graph, edge) {
                    let steps: Vec<_> = cycle.iter().map(|edge| graph[edge].to_string()).collect();
                    cycles.insert(format!("a cycle:\n  {}", steps.join("\n  ")));
                }
            }
        }
        cycles.into_iter().collect()
    }

    fn stray_unsafe(&self, rules: &Rules) -> Vec<String> {
        let stray = self.unsafe_files.iter().filter(|file| !file.starts_with(rules.unsafe_directory));
        stray.map(|file| format!("{file} has `unsafe` outside {}", rules.unsafe_directory)).collect()
    }

    fn imports(&self) -> Vec<Import<'_>> {
        let mut imports = Vec::new();
        for (name, from) in &self.modules {
            for path in &from.mentioned {
                let mut re_exporters = Vec::new();
                let Some(owner) = self.resolve(name, path, &mut re_exporters) else { continue };
                // A name that the file or one of its parents merely passes on is no import of that parent.
                re_exporters.retain(|module| !name.starts_with(module));
                for target in re_exporters.iter().chain([&owner]) {
                    let to = &self.modules[target];
                    if to.file != from.file {
                        imports.push(Import { from, to, path });
                    }
                }
            }
        }
        imports
    }

    /// Returns the module that is, or that defines, what `path` names inside `scope`. Returns `None` for a path into
    /// another crate. Adds each module whose `use` line was followed to `re_exporters`.
    fn resolve(
        &self,
        scope: &[String],
        path: &[String],
        re_exporters: &mut Vec<Segments>,
    ) -> Option<Segments> {
        let mut at = scope.to_vec();
        for (index, name) in path.iter().enumerate() {
            match name.as_str() {
                "crate" => at.clear(),
                "super" => _ = at.pop(),
                "self" => {}
                _ => match self.look_up(&at, name, re_exporters) {
                    Some(found) => at = found,
                    None if index == 0 => return None,
                    // The rest names a variant, a method or an item that a macro defines.
                    None => break,
                },
            }
        }
        Some(at)
    }

    fn look_up(&self, scope: &[String], name: &String, re_exporters: &mut Vec<Segments>) -> Option<Segments> {
        let module = self.modules.get(scope)?;
        let child = [scope, std::slice::from_ref(name)].concat();
        if self.modules.contains_key(&child) {
            return Some(child);
        }
        if module.defined.contains(name) {
            return Some(scope.to_vec());
        }
        if let Some(path) = module.used.get(name) {
            // `use log::log;` names another crate, not itself.
            if path[0] == *name {
                return None;
            }
            re_exporters.push(scope.to_vec());
            return self.resolve(scope, path, re_exporters);
        }
        let is_ours = |glob: &&Segments| {
            ["crate", "super", "self"].contains(&glob[0].as_str())
                || self.modules.contains_key(&[scope, &glob[..1]].concat())
        };
        // Two modules may import all of each other, so each is searched once.
        if module.globs.is_empty() || re_exporters.iter().any(|seen| seen == scope) {
            return None;
        }
        re_exporters.push(scope.to_vec());
        module.globs.iter().filter(is_ours).find_map(|glob| {
            let other = self.resolve(scope, glob, re_exporters)?;
            self.look_up(&other, name, re_exporters)
        })
    }
}

impl<'a> Import<'a> {
    /// The innermost module that contains both files, and its two children that lead to them. The module's own file
    /// is the child `mod`.
    fn fork(&self) -> (&'a [String], &'a str, &'a str) {
        let (from, to) = (&self.from.file_module, &self.to.file_module);
        let shared = from.iter().zip(to).take_while(|(a, b)| a == b).count();
        let child = |module: &'a Segments| module.get(shared).map_or("mod", String::as_str);
        (&from[..shared], child(from), child(to))
    }
}

impl fmt::Display for Import<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} imports `{}` from {}", self.from.file, self.path.join("::"), self.to.file)
    }
}

/// Which child of a module imports which.
type Edge<'a> = (&'a str, &'a str);
/// The edges among the children of one module, each with an import as its example.
type Graph<'a> = BTreeMap<Edge<'a>, &'a Import<'a>>;

/// Searches breadth first for a cycle through `first`. The cycle starts at its least edge, so that it reads the same
/// from whichever edge it was found.
fn shortest_cycle<'a>(graph: &Graph<'a>, first: Edge<'a>) -> Option<Vec<Edge<'a>>> {
    let mut reached = BTreeSet::from([first.1]);
    let mut walks = std::collections::VecDeque::from([vec![first]]);
    while let Some(mut walk) = walks.pop_front() {
        let end = walk[walk.len() - 1].1;
        if end == first.0 {
            let least = (0..walk.len()).min_by_key(|&index| walk[index])?;
            walk.rotate_left(least);
            return Some(walk);
        }
        for &edge in graph.keys() {
            if edge.0 == end && reached.insert(edge.1) {
                walks.push_back([&walk[..], &[edge]].concat());
            }
        }
    }
    None
}

fn has_unsafe(tokens: TokenStream) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(word) => word == "unsafe",
        TokenTree::Group(group) => has_unsafe(group.stream()),
        _ => false,
    })
}

/// Walks the syntax of one file and adds its modules to a [`Source`].
struct Collector<'a> {
    source: &'a mut Source,
    file: &'a str,
    file_module: Segments,
    current: Segments,
}

impl Collector<'_> {
    fn module(&mut self) -> &mut Module {
        self.source.modules.entry(self.current.clone()).or_insert_with(|| Module {
            file: self.file.into(),
            file_module: self.file_module.clone(),
            ..Module::default()
        })
    }

    fn define(&mut self, items: &[syn::Item]) {
        let names = items.iter().filter_map(|item| match item {
            syn::Item::Const(item) => Some(&item.ident),
            syn::Item::Enum(item) => Some(&item.ident),
            syn::Item::Fn(item) => Some(&item.sig.ident),
            syn::Item::Static(item) => Some(&item.ident),
            syn::Item::Struct(item) => Some(&item.ident),
            syn::Item::Trait(item) => Some(&item.ident),
            syn::Item::Type(item) => Some(&item.ident),
            _ => None,
        });
        self.module().defined.extend(names.map(ToString::to_string));
    }

    fn add_use(&mut self, mut path: Segments, tree: &UseTree) {
        let (name, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(path, &step.tree);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use(path.clone(), tree);
                }
                return;
            }
            UseTree::Glob(_) => {
                self.module().globs.push(path.clone());
                self.module().mentioned.insert(path);
                return;
            }
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        if name != "self" {
            path.push(name.to_string());
        }
        let bound = alias.unwrap_or_else(|| path[path.len() - 1].clone());
        self.module().used.insert(bound, path.clone());
        self.module().mentioned.insert(path);
    }

    /// A single word counts only where `use ..::*` may have brought it in. Otherwise its `use` line has counted.
    fn mention(&mut self, path: Segments) {
        let module = self.module();
        let is_type = path.first().is_some_and(|name| name.starts_with(char::is_uppercase));
        if !is_type && path.len() > 1 {
            module.mentioned.insert(path);
        } else if is_type && !module.globs.is_empty() {
            module.mentioned.insert(path[..1].to_vec());
        }
    }
}

impl Visit<'_> for Collector<'_> {
    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if let Some((_, items)) = &item.content {
            self.current.push(item.ident.to_string());
            self.define(items);
            visit::visit_item_mod(self, item);
            self.current.pop();
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use(Vec::new(), &item.tree);
    }

    /// `pub(in crate::engine)` imports nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        self.mention(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    /// The arguments of macros and attributes are not parsed, so their paths are picked from the tokens.
    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        let mut path = Vec::new();
        let mut colons = 0;
        for token in tokens.clone() {
            match token {
                TokenTree::Punct(mark) if mark.as_char() == ':' => {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(word) => {
                    if colons != 2 {
                        self.mention(std::mem::take(&mut path));
                    }
                    path.push(word.to_string());
                }
                TokenTree::Group(group) => self.visit_token_stream(&group.stream()),
                _ => {}
            }
            colons = 0;
        }
        self.mention(path);
    }
}

mod the_checks_themselves {
    use super::*;

    const RULES: Rules = Rules {
        orders: &[("", "front > core > wire"), ("core", "mod > a b > c")],
        wire_users: &["internals", "front", "wire"],
        unsafe_directory: "src/wire/",
    };

    fn source(files: &[(&str, &str)]) -> Source {
        let mut source = Source::default();
        source.add_file("src/lib.rs", "");
        for (file, text) in files {
            source.add_file(&format!("src/{file}.rs"), text);
        }
        source
    }

    #[test]
    fn every_way_to_write_an_import_counts_but_a_link_does_not() {
        let count =
            |text| source(&[("front", "pub struct F;"), ("core/mod", text)]).upward_imports(&RULES).len();
        assert_eq!(count("use crate::{front::{F as G}};"), 1);
        assert_eq!(count("use super::front::*;"), 1);
        assert_eq!(count("fn f(_: Vec<crate::front::F>) {}"), 1);
        assert_eq!(count("fn f() { assert!(g(S { x: super::front::F })); }"), 1);
        assert_eq!(count("mod tests { use super::super::front::F; }"), 1);
        assert_eq!(count("/// See [`crate::front::F`].\nfn f() { g(\"crate::front::F\"); }"), 0);
    }

    #[test]
    fn a_directory_has_an_order_of_its_own() {
        let source = source(&[
            ("core/mod", "pub use c::C; pub struct Core;"),
            ("core/a", "use super::{C, b};"),
            ("core/b", "use super::Core;"),
            ("core/c", "pub struct C; use super::a;"),
            ("core/d", ""),
        ]);
        let expected = [
            "src/core/b.rs imports `super::Core` from src/core/mod.rs, but mod is above b",
            "src/core/c.rs imports `super::a` from src/core/a.rs, but a is above c",
            "src/core/d.rs has no place in `mod > a b > c`",
        ];
        assert_eq!(source.upward_imports(&RULES), expected);
    }

    #[test]
    fn a_re_export_hides_neither_a_cycle_nor_the_protocol() {
        let source = source(&[
            ("core/mod", "pub use a::A; pub use self::b::*; pub use crate::wire::W;"),
            ("core/a", "use super::B; pub struct A;"),
            ("core/b/mod", "pub struct B;"),
            ("core/b/inner", "use crate::core::{A, W};"),
            ("wire", "pub struct W;"),
        ]);
        let cycle = "a cycle:\n  src/core/a.rs imports `super::B` from src/core/b/mod.rs\n  \
                     src/core/b/inner.rs imports `crate::core::A` from src/core/a.rs";
        assert_eq!(source.cycles(), [cycle]);
        let expected = [
            "src/core/mod.rs imports `crate::wire::W` from src/wire.rs",
            "src/core/b/inner.rs imports `crate::core::W` from src/wire.rs",
        ];
        assert_eq!(source.wire_imports(&RULES), expected);
    }

    #[test]
    fn a_type_and_its_submodules_may_use_each_other() {
        let files = [("core/mod", "use a::A; struct Core;"), ("core/a", "use super::Core; pub struct A;")];
        assert_none(source(&files).cycles());
    }

    #[test]
    fn unsafe_counts_in_code_only() {
        let code = "fn f() { g!(unsafe { h() }) }";
        let source = source(&[("wire/mod", code), ("core", code), ("front", "/// Not unsafe.\nfn f() {}")]);
        assert_eq!(source.stray_unsafe(&RULES), ["src/core.rs has `unsafe` outside src/wire/"]);
    }
}
