mod cache_types;
mod ops;
mod script;
