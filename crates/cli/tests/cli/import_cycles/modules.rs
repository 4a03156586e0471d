//! A crate's modules, and which of them each path in its source leads through.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, Item, Meta, UseTree};

/// The segments of a path. That of a module starts below the crate's root.
pub type Segments = Vec<String>;

#[derive(Default)]
pub struct Module {
    /// Every path in its `use` lines, its code and its macros, as written.
    pub paths: BTreeSet<Segments>,
    defined: BTreeSet<String>,
    imports: BTreeMap<String, Segments>,
    globs: Vec<Segments>,
}

/// Leaves out what is compiled only for tests.
pub struct Crate(pub BTreeMap<Segments, Module>);

/// What a path names.
enum Target {
    Module(Segments),
    Item,
}

impl Crate {
    pub fn read(root: &Path) -> Self {
        let (modules, folder) = (BTreeMap::new(), root.parent().unwrap().to_owned());
        let mut reader = Reader { modules, name: Vec::new(), folder };
        reader.read_items(&mut parse(root));
        Self(reader.modules)
    }

    /// The modules that a path in `from` leads through, following re-exports to the defining module.
    pub fn route(&self, from: &[String], path: &[String]) -> Vec<Segments> {
        let mut search = Search { modules: &self.0, route: Vec::new(), open: Vec::new() };
        search.resolve(from, path);
        search.route
    }
}

struct Search<'a> {
    modules: &'a BTreeMap<Segments, Module>,
    route: Vec<Segments>,
    /// The lookups in progress. `use anyhow::anyhow` would otherwise refer to itself.
    open: Vec<Segments>,
}

impl Search<'_> {
    /// `None` if the path leads out of the crate, or names a local variable.
    fn resolve(&mut self, from: &[String], path: &[String]) -> Option<Target> {
        let mut module = from.to_vec();
        for name in path {
            match name.as_str() {
                "crate" => module.clear(),
                "super" => drop(module.pop()),
                "self" => {}
                _ => match self.look_up(&module, name)? {
                    Target::Module(found) => module = found,
                    Target::Item => return Some(Target::Item),
                },
            }
            self.route.push(module.clone());
        }
        Some(Target::Module(module))
    }

    fn look_up(&mut self, within: &[String], name: &str) -> Option<Target> {
        let (module, child) = (&self.modules[within], [within, &[name.to_owned()]].concat());
        if self.modules.contains_key(&child) {
            return Some(Target::Module(child));
        }
        if module.defined.contains(name) {
            self.route.push(within.to_vec());
            return Some(Target::Item);
        }
        if self.open.contains(&child) {
            return None;
        }
        self.open.push(child);
        let found = match module.imports.get(name) {
            Some(path) => self.resolve(within, path),
            None => module.globs.iter().find_map(|glob| self.through_glob(within, glob, name)),
        };
        self.open.pop();
        found
    }

    fn through_glob(&mut self, within: &[String], glob: &[String], name: &str) -> Option<Target> {
        let before = self.route.len();
        let found = match self.resolve(within, glob) {
            Some(Target::Module(source)) => self.look_up(&source, name),
            _ => None,
        };
        if found.is_none() {
            self.route.truncate(before);
        }
        found
    }
}

fn parse(file: &Path) -> Vec<Item> {
    let source = std::fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
    syn::parse_file(&source).unwrap_or_else(|error| panic!("{}: {error}", file.display())).items
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        let Meta::List(list) = &attribute.meta else { return false };
        let condition = list.tokens.to_string().replace(' ', "");
        list.path.is_ident("cfg") && (condition == "test" || condition.starts_with("all(test,"))
    })
}

struct Reader {
    modules: BTreeMap<Segments, Module>,
    /// The module being read, and the folder of its children.
    name: Segments,
    folder: PathBuf,
}

impl Reader {
    fn module(&mut self) -> &mut Module {
        self.modules.entry(self.name.clone()).or_default()
    }

    fn read_items(&mut self, items: &mut [Item]) {
        self.module();
        for item in items {
            if let Item::Const(syn::ItemConst { ident, .. })
            | Item::Enum(syn::ItemEnum { ident, .. })
            | Item::Fn(syn::ItemFn { sig: syn::Signature { ident, .. }, .. })
            | Item::Macro(syn::ItemMacro { ident: Some(ident), .. })
            | Item::Static(syn::ItemStatic { ident, .. })
            | Item::Struct(syn::ItemStruct { ident, .. })
            | Item::Trait(syn::ItemTrait { ident, .. })
            | Item::Type(syn::ItemType { ident, .. }) = item
            {
                self.module().defined.insert(ident.to_string());
            }
            self.visit_item_mut(item);
        }
    }

    fn read_use(&mut self, mut path: Segments, tree: &UseTree) {
        let (ident, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.read_use(path, &step.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.read_use(path.clone(), tree));
            }
            UseTree::Glob(_) => {
                self.module().paths.insert(path.clone());
                return self.module().globs.push(path);
            }
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        path.extend((ident != "self").then(|| ident.to_string()));
        self.module().imports.insert(alias.unwrap_or_else(|| path.last().unwrap().clone()), path.clone());
        self.module().paths.insert(path);
    }

    /// A macro's arguments are not parsed, so this takes each run of names that are joined by `::`.
    fn read_tokens(&mut self, tokens: TokenStream) {
        let (mut paths, mut colons): (Vec<Segments>, _) = (Vec::new(), 0);
        let mut follows_name = false;
        for token in tokens {
            match &token {
                TokenTree::Punct(punct) if punct.as_char() == ':' => {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(name) if follows_name && colons == 2 => {
                    paths.last_mut().unwrap().push(name.to_string())
                }
                TokenTree::Ident(name) => paths.push(vec![name.to_string()]),
                TokenTree::Group(group) => self.read_tokens(group.stream()),
                TokenTree::Punct(_) | TokenTree::Literal(_) => {}
            }
            (follows_name, colons) = (matches!(token, TokenTree::Ident(_)), 0);
        }
        self.module().paths.extend(paths);
    }
}

impl VisitMut for Reader {
    fn visit_item_mod_mut(&mut self, item: &mut syn::ItemMod) {
        if is_for_tests(&item.attrs) {
            return;
        }
        self.name.push(item.ident.to_string());
        self.folder.push(item.ident.to_string());
        let file = Some(self.folder.with_extension("rs")).filter(|file| file.exists());
        let file = file.unwrap_or_else(|| self.folder.join("mod.rs"));
        self.read_items(&mut item.content.take().map_or_else(|| parse(&file), |(_, items)| items));
        self.name.pop();
        self.folder.pop();
    }

    fn visit_item_use_mut(&mut self, item: &mut syn::ItemUse) {
        if !is_for_tests(&item.attrs) {
            self.read_use(Vec::new(), &item.tree);
        }
    }

    fn visit_path_mut(&mut self, path: &mut syn::Path) {
        self.module().paths.insert(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit_mut::visit_path_mut(self, path);
    }

    fn visit_macro_mut(&mut self, call: &mut syn::Macro) {
        self.visit_path_mut(&mut call.path);
        self.read_tokens(call.tokens.clone());
    }
}
