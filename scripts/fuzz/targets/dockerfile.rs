//! Fuzzes the Dockerfile parser and variable expansion. Neither may panic, a quoted text must expand to itself, and
//! every parse error must name its line. An expansion may fail, so its other results are ignored.

#![no_main]

use bulkhead_dockerfile::{Dockerfile, Expander, quote};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let text = String::from_utf8_lossy(input);
    let variables = ["A=one/two.tar.gz".to_owned(), "E=".to_owned()];
    let expander = || Expander::new('\\', &variables);
    assert_eq!(expander().word(&quote(&text)).as_deref(), Ok(&*text));
    let _ = expander().heredoc(&text);
    match Dockerfile::parse(&text) {
        Ok(Dockerfile {
            escape, statements, ..
        }) => {
            let expander = Expander::new(escape, &variables);
            for statement in &statements {
                let _ = expander.word(&statement.text);
            }
        }
        Err(error) => assert!(
            error
                .to_string()
                .starts_with("dockerfile parse error on line ")
        ),
    }
});
