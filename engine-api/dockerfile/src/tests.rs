//! Tests of parsing and expansion, through the crate's public items.

use proptest::prelude::*;

use super::*;

const CLEAN: &str = "FROM busybox AS first\nENV A=1 \\\n    B=2\nRUN echo a \\\n && echo b\n\
                     COPY <<END /note\n# kept\nEND\n";

fn instructions(text: &str) -> Vec<Instruction> {
    Dockerfile::parse(text)
        .unwrap()
        .statements
        .into_iter()
        .map(|statement| statement.instruction)
        .collect()
}

/// Parses a `RUN` in the shell form, and returns its command and its `is_script`.
fn run(text: &str) -> (String, bool) {
    match instructions(text).remove(0) {
        Instruction::Run(Run {
            command: Command::Shell(script),
            is_script,
            ..
        }) => (script, is_script),
        other => panic!("{other:?}"),
    }
}

fn expand(text: &str) -> Result<String> {
    let variables = ["A=one", "EMPTY=", "FILE=/x/y.tar.gz"].map(str::to_owned);
    Expander::new('\\', &variables).word(text)
}

#[test]
fn untidy_files_read_like_a_clean_one() {
    for untidy in [
        CLEAN.replace('\n', "\r\n"),
        format!("\u{feff}{CLEAN}"),
        format!("\u{feff}# escape=`\r\n\n{}", CLEAN.replace('\\', "`")),
        format!("# a comment\n# escape=`\n{CLEAN}"),
        CLEAN
            .replace("FROM", "  from")
            .replace("AS first", "as FIRST")
            .replace("RUN ", "Run\t"),
        CLEAN.replace("\\\n", "\\ \t\n  # a comment \\\n\n"),
        CLEAN.trim_end().to_owned(),
    ] {
        assert_eq!(instructions(&untidy), instructions(CLEAN), "{untidy:?}");
    }
}

#[test]
fn an_error_names_the_line_on_which_its_statement_starts() {
    for (statement, cause) in [
        ("FETCH x", "unknown instruction: FETCH"),
        ("ENV A=1 \\\n B", "can't find = in \"B\""),
        ("COPY alone", "at least two arguments"),
        ("COPY --owner=1 a b", "unknown flag: owner"),
        ("COPY --chown=1 --chown=2 a b", "duplicate flag"),
        ("RUN --mount=type=cache true", "needs a target"),
        ("RUN --security=insecure true", "not support the --security"),
        ("RUN <<END\ntrue\nEND ", "no line is exactly \"END\""),
        ("CMD [1]", "strings only"),
        ("FROM a AS 1st", "invalid name for build stage"),
        (
            "HEALTHCHECK --timeout=5 CMD true",
            "--timeout must be a duration",
        ),
        ("ONBUILD FROM a", "isn't allowed"),
        ("U\0S\0E\0R\0", "UTF-16"),
    ] {
        let message = Dockerfile::parse(&format!("{CLEAN}\n{statement}\n"))
            .unwrap_err()
            .to_string();
        assert!(
            message.contains("on line 10: ") && message.contains(cause),
            "{message}"
        );
    }
}

#[test]
fn lines_that_end_in_cr_alone_are_not_taken_for_one() {
    let error = Dockerfile::parse(&CLEAN.replace('\n', "\r")).unwrap_err();
    assert!(error.to_string().contains("CR alone"), "{error}");
}

#[test]
fn heredocs_are_a_script_or_the_shells_input() {
    assert_eq!(
        run("RUN <<END\na\n\n# b\nEND"),
        ("a\n\n# b\n".to_owned(), false)
    );
    assert_eq!(
        run("RUN <<-'END'\n\t#!/bin/awk -f\n\tEND"),
        ("#!/bin/awk -f\n".to_owned(), true)
    );
    assert_eq!(
        run("RUN cat <<A - 3<< \"B\" >c\na\nA\nb\nB").0,
        "cat <<A - 3<< \"B\" >c\na\nA\nb\nB"
    );
}

#[test]
fn other_arrows_open_no_heredoc() {
    for command in [
        "echo $(( 1 << 2 )) $((1<<2))",
        "echo '<<A' \"a <<B\"",
        "cat <<<word",
    ] {
        assert_eq!(run(&format!("RUN {command}")).0, command);
    }
}

#[test]
fn only_a_comment_may_follow_a_json_array() {
    assert_eq!(
        instructions("CMD [\"a\"] # why"),
        instructions("CMD [\"a\"]")
    );
    assert_eq!(run("RUN [ \"$A\" ] && b").0, "[ \"$A\" ] && b");
}

#[test]
fn a_trigger_keeps_its_heredoc() {
    let [Instruction::Config(ConfigChange::OnBuild(trigger))] =
        &instructions("ONBUILD RUN <<END\ntrue\nEND")[..]
    else {
        panic!()
    };
    assert_eq!(run(trigger).0, "true\n");
}

#[test]
fn words_expand_as_in_a_shell() {
    for (word, wanted) in [
        (
            r"${FILE/\//_} ${FILE//./$A} ${FILE/y*./$} ${A#\*}",
            "_x/y.tar.gz /x/yonetaronegz /x/$gz one",
        ),
        ("$A/${A}x$UNSET$", "one/onex$"),
        (r#"'$A' "$A \$A \x \"" \$A"#, r#"$A one $A \x " $A"#),
        ("${EMPTY:-a}${EMPTY-b}${UNSET-c}${UNSET:-${A}}", "acone"),
        ("${EMPTY:+a}${EMPTY+b}${A:+'}'}${A:?}", "b}one"),
        (
            "${FILE#*/} ${FILE##*/} ${FILE%.*} ${FILE%%.*}",
            "x/y.tar.gz y.tar.gz /x/y.tar /x/y",
        ),
    ] {
        assert_eq!(expand(word).unwrap(), wanted);
    }
}

#[test]
fn a_bad_word_is_an_error() {
    let deep = "${A:-".repeat(100_000);
    for (word, cause) in [
        ("'a", "single-quote"),
        ("${A", "missing '}'"),
        ("${EMPTY:?say}", "EMPTY: say"),
        ("${A^}", "modifier"),
        (&deep, "nested"),
    ] {
        assert!(
            expand(word).unwrap_err().to_string().contains(cause),
            "{cause}"
        );
    }
}

#[test]
fn words_of_one_instruction_share_a_limit() {
    let expander = Expander::new('\\', &[format!("A={}", "a".repeat(3 << 20))]);
    assert!(expander.word("$A").is_ok());
    assert!(
        expander
            .word("$A")
            .unwrap_err()
            .to_string()
            .contains("limit of 4194304 bytes")
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_quoted_word_expands_to_itself(text in r#"[a '"$\\{}é]{0,12}"#) {
        prop_assert_eq!(expand(&quote(&text)).unwrap(), text);
    }

    #[test]
    fn any_text_is_parsed_or_has_its_line_named(
        text in r#"((FROM|RUN|COPY|ENV|ARG|ONBUILD|#)?( |--|<<|[-aé=$'"\\\[\]{}:\r\xa0]){0,12}\n){0,4}"#,
    ) {
        // Any result will do, as long as there is no panic.
        let _ = expand(&text);
        if let Err(error) = Dockerfile::parse(&text) {
            prop_assert!(error.to_string().starts_with("dockerfile parse error on line "));
        }
    }
}
