mod edit;
mod fixtures;
mod refusals;
mod rope;
mod variants;
