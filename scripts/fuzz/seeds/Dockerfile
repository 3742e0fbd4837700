# escape=\
ARG A=1 B
FROM --platform=linux/amd64 busybox:${A:-1} AS first
ENV C="${A#*/} ${A%%.*}" \
    D='${A//./_}' E=${A//./_}${B:+x}${A:?no}
LABEL a b
RUN --network=none <<-'END'
	#!/bin/sh
	END
RUN echo $(( 1 << 2 )) && cat <<A 3<<"B"
A
B
COPY --from=0 --chown=1:1 --chmod=644 --link <<END a /b/
$A
END
ADD --checksum=sha256:0 ["a", "b"]
HEALTHCHECK --interval=1m30s --retries=3 CMD ["true"]
ONBUILD RUN true
SHELL ["sh", "-c"]
ENTRYPOINT ["a"] # why
CMD b
EXPOSE 80-81/udp
VOLUME /a
USER a
WORKDIR /a
STOPSIGNAL TERM
MAINTAINER a
