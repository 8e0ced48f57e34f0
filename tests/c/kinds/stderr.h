/* What the device says on stderr. */
#pragma once
#include "cases.h"

/* Takes over stderr, and returns how often it has said `words` since. */
static inline int has_said(const char *words)
{
	static FILE *file;
	static char text[1 << 14];
	int count = 0;
	if (!file)
		dup2(fileno(file = MADE(tmpfile())), 2);
	CHECK(pread(2, text, sizeof text - 1, 0) >= 0, "stderr cannot be read");
	for (char *rest = text; words && (rest = strstr(rest, words)); rest++)
		count++;
	return count;
}
