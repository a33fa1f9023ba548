//! `--print` and `--stack`: what is added to a hit.

use std::collections::HashSet;
use std::fmt::{self, Display};
use std::sync::Arc;

use hbp::{Builder, Datum, Evaluator, Expression, Hit, Recorded, Result};
use serde::Serialize;
use serde::ser::{SerializeMap, Serializer};

use crate::values::Json;

const STACK: &str = "$stack";

pub(crate) struct Printer {
    values: Vec<(Arc<str>, Evaluator)>,
    stack: Option<Evaluator>,
}

/// Each value by its expression's text. One that has an error spoils no other.
#[derive(Default)]
pub(crate) struct Printed {
    values: Vec<(Arc<str>, Result<Datum>)>,
    stack: Option<Result<Datum>>,
}

/// Each expression once, with the text that its value is shown under.
pub(crate) fn distinct(all: &[Expression]) -> impl Iterator<Item = (Arc<str>, &Expression)> {
    let mut seen = HashSet::new();
    let texts = all.iter().map(|it| (Arc::<str>::from(it.to_string()), it));
    texts.filter(move |(text, _)| seen.insert(text.clone()))
}

impl Printed {
    pub(crate) fn is_empty(&self) -> bool {
        self.values.is_empty() && self.stack.is_none()
    }

    pub(crate) fn of(texts: &[Arc<str>], hit: &Recorded) -> Self {
        let values = texts.iter().cloned().zip(hit.values().iter().cloned());
        Self {
            values: values.collect(),
            stack: None,
        }
    }
}

impl Printer {
    pub(crate) async fn new(
        builder: &Builder,
        expressions: &[Expression],
        stack: bool,
    ) -> Result<Self> {
        let mut values = Vec::new();
        for (text, expression) in distinct(expressions) {
            values.push((text, builder.evaluator(expression).await?));
        }
        let stack = if stack {
            Some(builder.evaluator(STACK).await?)
        } else {
            None
        };
        Ok(Self { values, stack })
    }

    /// A return has only what its entry could not have, unless it `is_lone`.
    pub(crate) fn at(&mut self, hit: &Hit<'_>, is_lone: bool) -> Printed {
        let is_due = |it: &Evaluator| is_lone || it.expression().needs_return() == hit.is_return();
        let values = self.values.iter_mut().filter(|(_, it)| is_due(it));
        Printed {
            values: values
                .map(|(text, it)| (text.clone(), it.evaluate(hit)))
                .collect(),
            stack: (self.stack.as_mut().filter(|it| is_due(it))).map(|it| it.evaluate(hit)),
        }
    }
}

impl Display for Printed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (text, value) in &self.values {
            match value {
                Ok(value) => write!(f, "  {text} = {value}")?,
                Err(error) => write!(f, "  {text} = ({})", error.cause())?,
            }
        }
        match &self.stack {
            Some(Ok(Datum::Stack(stack))) => stack
                .frames
                .iter()
                .try_for_each(|it| write!(f, "\n    {it}")),
            Some(Err(error)) => write!(f, "\n    ({})", error.cause()),
            _ => Ok(()),
        }
    }
}

/// Pairs as an object.
pub(crate) struct Object<I>(pub I);

impl<K: Serialize, V: Serialize, I: Iterator<Item = (K, V)> + Clone> Serialize for Object<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.clone())
    }
}

impl Serialize for Printed {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_map(None)?;
        let values = self.values.iter().map(|(text, value)| (&**text, value));
        if !self.values.is_empty() {
            let shown = values
                .clone()
                .map(|(text, value)| (text, value.as_ref().ok().map(Json)));
            fields.serialize_entry("values", &Object(shown))?;
        }
        if let Some(stack) = &self.stack {
            fields.serialize_entry("stack", &stack.as_ref().ok().map(Json))?;
        }
        let all = values.chain(self.stack.iter().map(|stack| (STACK, stack)));
        let errors = all.filter_map(|(text, value)| Some((text, value.as_ref().err()?.cause())));
        if errors.clone().next().is_some() {
            fields.serialize_entry("errors", &Object(errors))?;
        }
        fields.end()
    }
}
