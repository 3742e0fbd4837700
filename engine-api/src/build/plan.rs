//! Splits a Dockerfile into the stages that a build runs. It knows nothing of HTTP, images or VMs.

use bulkhead_dockerfile::{
    Base, ConfigChange, Dockerfile, Instruction, KeyValue, Statement, error_at, quote,
};

use super::BuildResult;
use crate::error::{Error, Result};
use crate::filters::Labels;

/// The steps of one build, in the Dockerfile's order.
pub struct Plan {
    /// The Dockerfile's escape character.
    pub escape: char,
    /// The `ARG`s before the first `FROM`.
    pub global_args: Vec<Statement>,
    /// The value of the `syntax` directive.
    pub syntax: Option<String>,
    /// Every stage of the Dockerfile. There is at least one.
    pub stages: Vec<StagePlan>,
    /// The position of the stage that the build is for.
    pub target: usize,
    /// What the user is told before the first step.
    pub warnings: Vec<String>,
}

/// A `FROM`, and the steps up to the next one.
pub struct StagePlan {
    pub from: Statement,
    /// The arguments of `from`.
    pub base: Base,
    pub steps: Vec<Statement>,
}

impl Plan {
    /// Parses `dockerfile`, and plans a build of the stage called `target`, or of the last one. The result is to get
    /// `labels`.
    pub fn new(dockerfile: &str, target: Option<&str>, labels: &Labels) -> BuildResult<Self> {
        let dockerfile = Dockerfile::parse(dockerfile)?;
        let mut plan = Self {
            escape: dockerfile.escape,
            global_args: Vec::new(),
            syntax: dockerfile.syntax,
            stages: Vec::new(),
            target: 0,
            warnings: Vec::new(),
        };
        for line in dockerfile.empty_continuations {
            let warning = format!("Empty continuation line found in the statement on line {line}");
            plan.warnings.push(warning);
        }
        for statement in dockerfile.statements {
            plan.add(statement)?;
        }
        plan.target = match target {
            Some(name) => plan.position_of(&name.to_lowercase()).ok_or_else(|| {
                Error::Invalid(format!("target stage {name:?} could not be found"))
            })?,
            None => plan.stages.len().saturating_sub(1),
        };
        let Some(last) = plan.stages.get_mut(plan.target) else {
            return Err(Error::invalid("the Dockerfile cannot be empty: it needs a FROM").into());
        };
        for (name, value) in labels {
            last.steps.push(label_step(name, value, last.from.line));
        }
        Ok(plan)
    }

    /// Fails if a step up to the target has a flag that the classic builder does not take.
    pub fn check_classic(&self) -> Result<()> {
        let stages = self.stages[..=self.target].iter();
        for statement in stages.flat_map(|stage| &stage.steps) {
            check_classic(&statement.instruction)
                .map_err(|error| error_at(statement.line, error))?;
        }
        Ok(())
    }

    /// Adds the Dockerfile's next statement.
    fn add(&mut self, statement: Statement) -> BuildResult<()> {
        if let Instruction::From(base) = &statement.instruction {
            if let Some(name) = &base.name
                && self.position_of(name).is_some()
            {
                let cause = format!("{name} stage name already used");
                return Err(error_at(statement.line, cause).into());
            }
            self.stages.push(StagePlan {
                base: base.clone(),
                from: statement,
                steps: Vec::new(),
            });
        } else if let Some(stage) = self.stages.last_mut() {
            stage.steps.push(statement);
        } else if let Instruction::Arg(_) = statement.instruction {
            self.global_args.push(statement);
        } else {
            let cause = "no build stage in current context: FROM must come first";
            return Err(error_at(statement.line, cause).into());
        }
        Ok(())
    }

    /// Finds a stage by its name in lower case.
    pub(super) fn position_of(&self, name: &str) -> Option<usize> {
        let is_named = |stage: &StagePlan| stage.base.name.as_deref() == Some(name);
        self.stages.iter().position(is_named)
    }

    /// Counts the steps up to the target as the classic builder numbers them, with each `FROM` and each global `ARG`.
    pub fn step_count(&self) -> usize {
        let stages = self.stages[..=self.target].iter();
        let in_stages: usize = stages.map(|stage| 1 + stage.steps.len()).sum();
        self.global_args.len() + in_stages
    }
}

/// Fails if the instruction has a flag that the classic builder does not take.
pub fn check_classic(instruction: &Instruction) -> Result<()> {
    match instruction.buildkit_flag() {
        Some(flag) => Err(Error::Invalid(format!(
            "the --{flag} option requires BuildKit: use docker buildx build"
        ))),
        None => Ok(()),
    }
}

/// Makes a `LABEL` step of a label that the request gives, so that it is cached like any other step.
fn label_step(name: &str, value: &str, line: usize) -> Statement {
    let label = KeyValue {
        key: quote(name),
        value: quote(value),
    };
    Statement {
        line,
        last_line: line,
        text: format!("LABEL {name}={value}"),
        instruction: Instruction::Config(ConfigChange::Label(vec![label])),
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
            .error
            .to_string()
    }

    #[test]
    fn the_target_is_last_and_gets_the_labels() {
        let plan = Plan::new(
            STAGES,
            Some("TWO"),
            &[("a".to_owned(), "b".to_owned())].into(),
        )
        .ok()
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
