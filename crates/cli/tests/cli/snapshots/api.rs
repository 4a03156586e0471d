//! The public items of the `dacapo` crate, read from its source.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, Fields, Ident, ImplItem, Item, Type, UseTree, Visibility};

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> =
        paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect();
    paths.sort();
    paths
}

fn items(path: &Path) -> Vec<Item> {
    syn::parse_file(&std::fs::read_to_string(path).unwrap()).unwrap().items
}

fn is_public(visibility: &Visibility) -> bool {
    matches!(visibility, Visibility::Public(_))
}

fn exported(tree: &UseTree) -> Vec<Ident> {
    match tree {
        UseTree::Path(path) => exported(&path.tree),
        UseTree::Group(group) => group.items.iter().flat_map(exported).collect(),
        UseTree::Name(name) => vec![name.ident.clone()],
        _ => panic!("the snapshot cannot follow a glob or a renaming"),
    }
}

/// The name that an item defines, or the type that it implements.
fn subject(item: &Item) -> Option<&Ident> {
    match item {
        Item::Struct(syn::ItemStruct { vis, ident, .. })
        | Item::Enum(syn::ItemEnum { vis, ident, .. })
        | Item::Trait(syn::ItemTrait { vis, ident, .. })
        | Item::Type(syn::ItemType { vis, ident, .. }) => is_public(vis).then_some(ident),
        Item::Impl(block) if let Type::Path(name) = &*block.self_ty => {
            Some(&name.path.segments.last()?.ident)
        }
        _ => None,
    }
}

/// Takes out all that a caller cannot rely on: bodies, private members, and the wording of docs and errors.
struct Outline;

impl VisitMut for Outline {
    fn visit_attributes_mut(&mut self, attributes: &mut Vec<Attribute>) {
        let is_kept = |name: &Ident| ["derive", "default", "non_exhaustive"].iter().any(|kept| name == kept);
        attributes.retain(|attribute| attribute.path().get_ident().is_some_and(is_kept));
    }

    fn visit_block_mut(&mut self, block: &mut syn::Block) {
        block.stmts.clear();
    }

    fn visit_item_struct_mut(&mut self, item: &mut syn::ItemStruct) {
        let public: Vec<_> = item.fields.iter().filter(|field| is_public(&field.vis)).collect();
        if public.len() < item.fields.len() {
            item.fields = Fields::Named(syn::parse_quote!({ #(#public,)* private: _ }));
        }
        visit_mut::visit_item_struct_mut(self, item);
    }

    fn visit_item_impl_mut(&mut self, block: &mut syn::ItemImpl) {
        let is_hidden =
            |attribute: &Attribute| attribute.parse_args::<Ident>().is_ok_and(|word| word == "hidden");
        block.items.retain(|member| match member {
            ImplItem::Fn(syn::ImplItemFn { vis, attrs, .. })
            | ImplItem::Const(syn::ImplItemConst { vis, attrs, .. }) => {
                is_public(vis) && !attrs.iter().any(is_hidden)
            }
            _ => true,
        });
        visit_mut::visit_item_impl_mut(self, block);
    }
}

/// Joins a type's inherent `impl` blocks, if it has several, so that it does not matter which files hold them.
fn join_blocks(items: &mut Vec<Item>) {
    let is_inherent = |item: &mut Item| matches!(item, Item::Impl(block) if block.trait_.is_none());
    let Some(first) = items.iter_mut().position(is_inherent) else { return };
    for later in items.extract_if(first + 1.., is_inherent).collect::<Vec<_>>() {
        let (Item::Impl(joined), Item::Impl(later)) = (&mut items[first], later) else { continue };
        joined.items.extend(later.items);
        joined.items.sort_by_key(|member| match member {
            ImplItem::Fn(function) => Some(function.sig.ident.clone()),
            _ => None,
        });
    }
}

#[test]
fn the_api_is_that_of_its_snapshot() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../dacapo/src");
    let mut api = BTreeMap::new();
    for item in items(&root.join("lib.rs")) {
        match item {
            Item::Use(item) => api.extend(exported(&item.tree).into_iter().map(|name| (name, Vec::new()))),
            Item::Mod(module) if !is_public(&module.vis) => {}
            _ => panic!("the snapshot expects only private modules and `pub use` in lib.rs"),
        }
    }
    for mut item in sources(&root).iter().flat_map(|path| items(path)) {
        if let Some(entry) = subject(&item).and_then(|name| api.get_mut(name)) {
            Outline.visit_item_mut(&mut item);
            if !matches!(&item, Item::Impl(block) if block.trait_.is_none() && block.items.is_empty()) {
                entry.push(item);
            }
        }
    }
    let outlines = api.into_iter().map(|(name, mut items)| {
        let is_impl = |item: &Item| matches!(item, Item::Impl(_));
        assert_eq!(items.iter().filter(|item| !is_impl(item)).count(), 1, "definitions of {name}");
        items.sort_by_key(is_impl);
        join_blocks(&mut items);
        prettyplease::unparse(&syn::parse_quote!(#(#items)*))
    });
    super::compare("api.txt", &outlines.collect::<Vec<_>>().join("\n"));
}

/// What the source does not spell out. This only has to compile.
const _: fn() = || {
    use dacapo::{Error, Event, Grammar, Model, ReplyParser, Request, Session, Tokenizer};
    fn sent<T: Send>() {}
    fn shared<T: Send + Sync>() {}
    sent::<(Grammar, Request, Session)>();
    shared::<(Error, Event, Model, ReplyParser, Tokenizer)>();
};
