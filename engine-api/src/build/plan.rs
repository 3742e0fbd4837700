//! From a Dockerfile to the stages that a build takes. It knows nothing of HTTP, images or VMs.

use bulkhead_dockerfile::{Base, Dockerfile, Instruction, Setting, Statement, error_at, quote};

use crate::error::{Error, Result};
use crate::filters::Labels;

pub struct Plan {
    pub escape: char,
    /// The `ARG`s before the first `FROM`.
    pub preamble: Vec<Statement>,
    /// The last is the target.
    pub stages: Vec<StagePlan>,
    pub warnings: Vec<String>,
}

pub struct StagePlan {
    pub from: Statement,
    pub base: Base,
    pub steps: Vec<Statement>,
}

/// A label of the request's is a step like any other, so that it is cached like one.
fn label_step((name, value): (&String, &String), line: usize) -> Statement {
    let setting = Setting::Label(vec![(quote(name), quote(value))]);
    Statement {
        line,
        text: format!("LABEL {name}={value}"),
        instruction: Instruction::Set(setting),
    }
}

impl Plan {
    pub fn new(dockerfile: &str, target: Option<&str>, labels: &Labels) -> Result<Self> {
        let Dockerfile {
            escape,
            statements,
            gaps,
        } = Dockerfile::parse(dockerfile)?;
        let (mut preamble, mut stages) = (Vec::new(), Vec::<StagePlan>::new());
        for statement in statements {
            match (&statement.instruction, stages.last_mut()) {
                (Instruction::From(base), _) => {
                    if let Some(name) = &base.name
                        && stages.iter().any(|stage| stage.base.name == base.name)
                    {
                        return Err(error_at(
                            statement.line,
                            format_args!("{name} stage name already used"),
                        )
                        .into());
                    }
                    stages.push(StagePlan {
                        base: base.clone(),
                        from: statement,
                        steps: Vec::new(),
                    });
                }
                (_, Some(stage)) => stage.steps.push(statement),
                (Instruction::Arg(_), None) => preamble.push(statement),
                (_, None) => {
                    return Err(error_at(
                        statement.line,
                        "no build stage in current context: FROM must come first",
                    )
                    .into());
                }
            }
        }
        if let Some(target) = target {
            let index = stages
                .iter()
                .position(|stage| stage.base.name == Some(target.to_lowercase()));
            let index = index.ok_or_else(|| {
                Error::Invalid(format!("target stage {target:?} could not be found"))
            })?;
            stages.truncate(index + 1);
        }
        let last = stages
            .last_mut()
            .ok_or_else(|| Error::invalid("the Dockerfile cannot be empty: it needs a FROM"))?;
        last.steps
            .extend(labels.iter().map(|label| label_step(label, last.from.line)));
        let gap = |line| format!("Empty continuation line found in the statement on line {line}");
        Ok(Self {
            escape,
            preamble,
            stages,
            warnings: gaps.into_iter().map(gap).collect(),
        })
    }

    pub fn step_count(&self) -> usize {
        self.preamble.len()
            + self
                .stages
                .iter()
                .map(|stage| 1 + stage.steps.len())
                .sum::<usize>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STAGES: &str = "ARG A\nFROM a AS one\nRUN a\nFROM b AS two\nFROM c";

    fn failure(dockerfile: &str, target: Option<&str>) -> String {
        Plan::new(dockerfile, target, &Labels::new())
            .map(drop)
            .unwrap_err()
            .to_string()
    }

    #[test]
    fn the_target_is_last_and_gets_the_labels() {
        let plan = Plan::new(
            STAGES,
            Some("TWO"),
            &[("a".to_owned(), "b".to_owned())].into(),
        )
        .unwrap();
        assert_eq!(
            (plan.step_count(), plan.stages[1].steps[0].text.as_str()),
            (5, "LABEL a=b")
        );
    }

    #[test]
    fn a_plan_that_cannot_work_is_refused() {
        assert!(failure(STAGES, Some("three")).contains("\"three\" could not be found"));
        assert!(
            failure("FROM a AS one\nFROM b AS One", None)
                .contains("line 2: one stage name already used")
        );
        assert!(failure("ARG A\nRUN a", None).contains("line 2: no build stage"));
        assert!(failure("# nothing\nARG A", None).contains("needs a FROM"));
    }
}
