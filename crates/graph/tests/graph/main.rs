mod ops;
mod script;
