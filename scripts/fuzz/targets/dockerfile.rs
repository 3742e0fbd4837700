//! Dockerfiles, and the words in them.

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
            statements
                .iter()
                .for_each(|statement| drop(expander.word(&statement.text)));
        }
        Err(error) => assert!(
            error
                .to_string()
                .starts_with("dockerfile parse error on line ")
        ),
    }
});
