//! Whether, and how hard, a request asks the model to reason.

use crate::error::Result;
use crate::fields::Field;

#[derive(Clone, Copy)]
pub struct Effort<'a> {
    /// The template's `enable_thinking`.
    pub thinking: Option<bool>,
    /// The template's `reasoning_effort`, such as `low`.
    pub level: Option<&'a str>,
}

impl<'a> Effort<'a> {
    /// Takes every API's fields on every route, since gateways mix them.
    pub fn read(body: &Field<'a>) -> Result<Self> {
        let mut effort =
            Self { thinking: None, level: body.at("output_config").object()?.at("effort").get()? };
        effort.set(&body.at("reasoning").object()?.at("effort"))?;
        effort.set(&body.at("reasoning_effort"))?;
        let switch = body.at("thinking").object()?.at("type").get::<&str>()?.map(|kind| kind != "disabled");
        Ok(Self { thinking: switch.or(effort.thinking), ..effort })
    }

    /// Applies one of OpenAI's levels, of which all but `none` turn reasoning on.
    pub fn set(&mut self, level: &Field<'a>) -> Result<()> {
        if let Some(level) = level.get()? {
            *self =
                Self { thinking: Some(level != "none"), level: Some(level).filter(|&level| level != "none") };
        }
        Ok(())
    }
}
