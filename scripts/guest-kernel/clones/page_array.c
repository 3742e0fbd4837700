// SPDX-License-Identifier: GPL-2.0
/*
 * Included by mm/sparse.c.
 *
 * The array of struct page is most of what a booted guest has touched, and no device ever reads or writes it. With
 * page_array=SIZE@ADDRESS it goes in that range, which the host also reserves with memmap=. The host can then share
 * the range between clones, copy-on-write, which it cannot do with memory that vhost-user devices use.
 */
static phys_addr_t page_array_address __initdata;
static phys_addr_t page_array_size __initdata;

static int __init parse_page_array(char *text)
{
	phys_addr_t size;

	if (!text)
		return -EINVAL;
	size = memparse(text, &text);
	if (*text != '@')
		return -EINVAL;
	page_array_address = memparse(text + 1, NULL);
	page_array_size = size;
	return 0;
}
early_param("page_array", parse_page_array);

/* Sections that do not fit in the range get ordinary memory. */
static bool __init clones_use_page_array(unsigned long size)
{
	if (!page_array_size)
		return false;
	sparsemap_buf = __va(page_array_address);
	sparsemap_buf_end = sparsemap_buf + min_t(phys_addr_t, size, page_array_size);
	page_array_size = 0;
	return true;
}
